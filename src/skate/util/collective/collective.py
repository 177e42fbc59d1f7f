"""The operations. Each returns when this rank's part is done, and changes its outputs in place."""

import contextlib
from collections.abc import Iterator
from typing import Any

from skate.util.collective.groups import Group, check_rank, group_named
from skate.util.collective.types import ReduceOp


def allreduce(tensor: Any, group_name: str = "default", op: ReduceOp = ReduceOp.SUM) -> None:
    """Combine all ranks' tensors, and give every rank the result."""
    group = group_named(group_name)
    with _output(group, tensor) as data:
        group.backend.allreduce([data], _torch_op(group, op)).wait()


def reduce(
    tensor: Any, dst_rank: int = 0, group_name: str = "default", op: ReduceOp = ReduceOp.SUM
) -> None:
    """Combine all ranks' tensors into that of `dst_rank`. The others stay as they are."""
    group = group_named(group_name)
    _reduce(group, tensor, tensor, dst_rank, op)


def reducescatter(
    tensor: Any, tensor_list: list[Any], group_name: str = "default", op: ReduceOp = ReduceOp.SUM
) -> None:
    """Combine all ranks' lists item by item, and put item `i` in the tensor of rank `i`."""
    group = group_named(group_name)
    _check_one_for_each_rank(group, tensor_list, tensor)
    # Copied first, since the output may be one of the inputs.
    for rank, part in enumerate([_input(group, part).clone() for part in tensor_list]):
        _reduce(group, tensor, part, rank, op)


def broadcast(tensor: Any, src_rank: int = 0, group_name: str = "default") -> None:
    """Copy the tensor of `src_rank` into that of every other rank."""
    group = group_named(group_name)
    check_rank(src_rank, group.size)
    if group.rank == src_rank:
        group.backend.broadcast(_input(group, tensor), src_rank).wait()
        return
    with _output(group, tensor) as data:
        group.backend.broadcast(data, src_rank).wait()


def allgather(tensor_list: list[Any], tensor: Any, group_name: str = "default") -> None:
    """Copy the tensor of rank `i` into item `i` of every rank's list."""
    group = group_named(group_name)
    _check_one_for_each_rank(group, tensor_list, tensor)
    with contextlib.ExitStack() as stack:
        outputs = [stack.enter_context(_output(group, item)) for item in tensor_list]
        group.backend.allgather([outputs], [_input(group, tensor)]).wait()


def barrier(group_name: str = "default") -> None:
    """Wait until every rank has called this."""
    group_named(group_name).backend.barrier().wait()


def send(tensor: Any, dst_rank: int, group_name: str = "default") -> None:
    group = group_named(group_name)
    _check_peer(group, dst_rank)
    group.backend.send([_input(group, tensor)], dst_rank, 0).wait()


def recv(tensor: Any, src_rank: int, group_name: str = "default") -> None:
    group = group_named(group_name)
    _check_peer(group, src_rank)
    with _output(group, tensor) as data:
        group.backend.recv([data], src_rank, 0).wait()


def _reduce(group: Group, output: Any, part: Any, root: int, op: ReduceOp) -> None:
    check_rank(root, group.size)
    # Gloo uses the other ranks' tensors as scratch space.
    data = _input(group, part).clone()
    group.backend.reduce(data, root, _torch_op(group, op)).wait()
    if group.rank == root:
        with _output(group, output) as result:
            result.copy_(data)


def _input(group: Group, value: Any) -> Any:
    """Return a contiguous tensor on the group's device, in the value's own memory if possible."""
    if _is_numpy(value):
        usable = value.flags.writeable and value.flags.c_contiguous
        value = value if usable else value.copy()
    elif not group.torch.is_tensor(value) and not hasattr(value, "__cuda_array_interface__"):
        raise RuntimeError(f"A collective takes arrays or tensors, not a {type(value).__name__}")
    return group.torch.as_tensor(value).detach().to(group.device).contiguous()


@contextlib.contextmanager
def _output(group: Group, value: Any) -> Iterator[Any]:
    """Like `_input`, but what is written to the tensor ends up in the value."""
    if _is_numpy(value) and not value.flags.writeable:
        raise ValueError(
            "This array is read-only, as those from tasks and the store are, "
            "and a collective changes it in place; pass its .copy()"
        )
    data = _input(group, value)
    yield data
    if _is_numpy(value):
        if value.ctypes.data != data.data_ptr():
            value[...] = data.cpu().numpy()
    elif (target := group.torch.as_tensor(value).detach()).data_ptr() != data.data_ptr():
        target.copy_(data)


def _is_numpy(value: object) -> bool:
    return hasattr(value, "__array_interface__") and hasattr(value, "flags")


def _torch_op(group: Group, op: ReduceOp) -> Any:
    return getattr(group.torch.distributed.ReduceOp, ReduceOp(op).name)


def _check_one_for_each_rank(group: Group, tensors: list[Any], like: Any) -> None:
    if not isinstance(tensors, list) or len(tensors) != group.size:
        raise RuntimeError(f"tensor_list must be a list of {group.size} tensors, one for each rank")
    shapes = {tuple(getattr(item, "shape", ())) for item in (like, *tensors)}
    if len(shapes) > 1:
        raise RuntimeError(f"The tensors must have one shape, but have {sorted(shapes)}")


def _check_peer(group: Group, rank: int) -> None:
    check_rank(rank, group.size)
    if rank == group.rank:
        raise RuntimeError(f"Rank {rank} cannot send to or receive from itself")
