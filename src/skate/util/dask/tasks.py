"""What a worker does with one task of a Dask graph."""

from collections.abc import Sequence
from typing import Any

from dask.task_spec import DataNode, Task

import skate
from skate.util.dask.callbacks import Hook


@skate.remote
def dask_task(
    node: Any,
    key: object,
    hooks: Sequence[tuple[Hook | None, Hook | None]],
    dependencies: Sequence[object],
    *values: object,
) -> Any:
    states = [before(key, list(values)) if before else None for before, _ in hooks]
    result = _with_values(node)(dict(zip(dependencies, values, strict=True)))
    for (_, after), state in zip(hooks, states, strict=True):
        if after:
            after(key, result, state)
    return result


def _with_values(part: Any) -> Any:
    """Read the references inside a task: its arguments, or persisted data that Dask fused in."""
    if isinstance(part, skate.ObjectRef):
        return skate.get(part)
    if isinstance(part, Task):
        part.args, part.kwargs = _with_values(part.args), _with_values(part.kwargs)
    elif isinstance(part, DataNode) and isinstance(part.value, skate.ObjectRef):
        return DataNode(part.key, skate.get(part.value))
    elif type(part) in (list, tuple):
        return type(part)(map(_with_values, part))
    elif type(part) is dict:
        return {key: _with_values(value) for key, value in part.items()}
    return part
