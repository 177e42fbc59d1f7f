"""The groups that this process belongs to.

Each is a backend object of its own, apart from torch's default group, which stays free for the
program to use.
"""

import datetime
from collections.abc import Sequence
from typing import Any

import skate
from skate.extras import import_from_extra
from skate.util.collective.rendezvous import meet
from skate.util.collective.types import Backend
from skate.util.helpers import as_completed

_JOIN_MILLISECONDS = 300_000
_OPERATION_TIMEOUT = datetime.timedelta(minutes=30)


class Group:
    def __init__(self, name: str, rank: int, size: int, backend: Backend, seconds: float) -> None:
        self.torch = import_from_extra("torch", "train")
        if not is_backend_available(backend):
            raise RuntimeError(f"This process cannot use {backend}; without a GPU, choose 'gloo'")
        self.rank, self.size = rank, size
        self.device = "cuda" if backend is Backend.NCCL else "cpu"
        # Kept here because torch holds only the store's native half.
        self._store = meet(name, rank, size, backend, seconds)
        if backend is Backend.NCCL:
            kind = self.torch.distributed.ProcessGroupNCCL
            options = kind.Options()
        else:
            kind = self.torch.distributed.ProcessGroupGloo
            options = kind._Options()
            # Left alone, gloo listens on whatever address the host's name has.
            options._devices = [kind.create_device(hostname=skate.util.get_node_ip_address())]
        options._timeout = _OPERATION_TIMEOUT
        self.backend = kind(self._store, rank, size, options)


_groups: dict[str, Group] = {}


def is_backend_available(backend: str) -> bool:
    try:
        torch = import_from_extra("torch", "train")
    except ModuleNotFoundError:
        return False
    if Backend(backend) is Backend.GLOO:
        return bool(torch.distributed.is_gloo_available())
    return bool(torch.distributed.is_nccl_available() and torch.cuda.is_available())


def gloo_available() -> bool:
    return is_backend_available(Backend.GLOO)


def nccl_available() -> bool:
    return is_backend_available(Backend.NCCL)


def init_collective_group(
    world_size: int,
    rank: int,
    backend: str = Backend.NCCL,
    group_name: str = "default",
    gloo_timeout: int = _JOIN_MILLISECONDS,
) -> None:
    """Join a group, and wait up to `gloo_timeout` milliseconds for its other ranks."""
    if not group_name or not isinstance(group_name, str):
        raise ValueError(f"group_name is {group_name!r}; use a string that is not empty")
    check_rank(rank, world_size)
    if group_name in _groups:
        raise RuntimeError(f"This process is already in the collective group {group_name!r}")
    _groups[group_name] = Group(group_name, rank, world_size, Backend(backend), gloo_timeout / 1000)


def create_collective_group(
    actors: Sequence[Any],
    world_size: int,
    ranks: Sequence[int],
    backend: str = Backend.NCCL,
    group_name: str = "default",
    gloo_timeout: int = _JOIN_MILLISECONDS,
) -> None:
    """Make each actor join a group with the rank at its place in `ranks`, and wait for that."""
    if not len(set(actors)) == len(actors) == world_size or sorted(ranks) != [*range(world_size)]:
        raise RuntimeError(
            f"A group of {world_size} needs that many different actors, and each rank from 0 once; "
            f"these are {len(set(actors))} actors with the ranks {list(ranks)}"
        )
    settings = (Backend(backend), group_name, gloo_timeout)
    rank_of = dict(zip(actors, ranks, strict=True))
    context = skate.get_runtime_context()
    # A member that calls this would wait for ever for a call to itself.
    own_rank = rank_of.pop(context.current_actor, None) if context.get_actor_id() else None
    joining = [
        actor.__ray_call__.remote(_join, world_size, rank, *settings)
        for actor, rank in rank_of.items()
    ]
    if own_rank is not None:
        init_collective_group(world_size, own_rank, *settings)
    # In order of completion, so that one rank's failure is not hidden by the others' wait for it.
    list(as_completed(joining, chunk_size=1, progress=False))


def _join(actor: object, *arguments: Any) -> None:
    init_collective_group(*arguments)


def destroy_collective_group(group_name: str = "default") -> None:
    """Leave a group, if this process is in it."""
    if group := _groups.pop(group_name, None):
        group.backend.shutdown()


def is_group_initialized(group_name: str = "default") -> bool:
    return group_name in _groups


def get_rank(group_name: str = "default") -> int:
    """Return this process's rank, or -1 if it is not in the group."""
    return _groups[group_name].rank if group_name in _groups else -1


def get_collective_group_size(group_name: str = "default") -> int:
    """Return the number of ranks, or -1 if this process is not in the group."""
    return _groups[group_name].size if group_name in _groups else -1


def group_named(name: str) -> Group:
    if name not in _groups:
        raise RuntimeError(
            f"This process is not in the collective group {name!r}; call init_collective_group"
        )
    return _groups[name]


def check_rank(rank: int, size: int) -> None:
    if not 0 <= rank < size:
        raise ValueError(f"There is no rank {rank} in a group of {size}; ranks count from 0")
