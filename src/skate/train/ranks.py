"""Decisions about ranks: who is which, who sees which GPU, and who stores which file. No I/O."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from skate.train.messages import Request


class Host(NamedTuple):
    """Where a worker has landed."""

    node_id: str
    # Its own GPUs, as CUDA_VISIBLE_DEVICES names them.
    gpus: tuple[str, ...]


@dataclass(frozen=True)
class Rank:
    host: Host
    world_rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    node_rank: int
    visible_gpus: tuple[str, ...]

    @property
    def is_one_node(self) -> bool:
        return self.local_world_size == self.world_size

    @property
    def cuda_indices(self) -> list[int]:
        return [self.visible_gpus.index(name) for name in self.host.gpus]

    @property
    def variables(self) -> dict[str, str]:
        variables = {
            "RANK": str(self.world_rank),
            "WORLD_SIZE": str(self.world_size),
            "LOCAL_RANK": str(self.local_rank),
            "LOCAL_WORLD_SIZE": str(self.local_world_size),
            "NODE_RANK": str(self.node_rank),
        }
        if self.visible_gpus:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(self.visible_gpus)
        return variables


def assign_ranks(hosts: Sequence[Host], share_gpus: bool) -> dict[int, Rank]:
    """Map each host's index to its rank, in the order of ranks.

    A node's ranks are consecutive, and follow its devices: with a GPU each, `cuda:LOCAL_RANK` is
    a worker's own, as many libraries assume.
    """
    on_node = defaultdict(list)
    for index, host in enumerate(hosts):
        on_node[host.node_id].append(index)
    ranks: dict[int, Rank] = {}
    for node_rank, indices in enumerate(on_node.values()):
        indices.sort(key=lambda index: [(len(name), name) for name in hosts[index].gpus])
        all_gpus = tuple(dict.fromkeys(name for index in indices for name in hosts[index].gpus))
        for local_rank, index in enumerate(indices):
            host = hosts[index]
            visible = all_gpus if share_gpus else host.gpus
            place = (len(ranks), len(hosts), local_rank, len(indices), node_rank)
            ranks[index] = Rank(host, *place, visible)
    return ranks


def share_a_gpu(hosts: Sequence[Host]) -> bool:
    used = [(host.node_id, name) for host in hosts for name in host.gpus]
    return len(set(used)) < len(used)


def divide_files(offers: Sequence[list[str] | None]) -> list[list[str] | None]:
    """Give each file to the lowest rank that has it, since two writers would garble it."""
    taken: set[str] = set()
    shares: list[list[str] | None] = []
    is_first = True
    for files in offers:
        own = [name for name in files or () if name not in taken]
        taken.update(own)
        # The first takes part even with no file, so that an empty checkpoint is one too.
        shares.append(own if own or (is_first and files is not None) else None)
        is_first &= files is None
    return shares


def disagreement(requests: dict[int, Request]) -> str:
    """Say how the ranks that wait can never all meet; empty if they still can."""
    first_of_kind = {request.doing: rank for rank, request in sorted(requests.items())[::-1]}
    if len(first_of_kind) < 2:
        return ""
    pairs = sorted((rank, doing) for doing, rank in first_of_kind.items())
    return (
        ", but ".join(f"rank {rank} {doing}" for rank, doing in pairs)
        + ". Every rank must make these calls equally often, and in the same order"
    )
