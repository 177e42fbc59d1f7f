"""Hooks around the submission and the running of Dask's tasks."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, NamedTuple, Self

from dask.callbacks import Callback

import skate

Hook = Callable[..., Any]


class RayCallback(NamedTuple):
    """The hooks of one callback."""

    ray_presubmit: Hook | None  # (task, key, deps); a result other than None replaces the task
    ray_postsubmit: Hook | None  # (task, key, deps, object_ref)
    ray_pretask: Hook | None  # (key, arguments), in the worker
    ray_posttask: Hook | None  # (key, result, what pretask returned), in the worker
    ray_postsubmit_all: Hook | None  # (object_refs, dsk)
    ray_finish: Hook | None  # (result)


class RayCallbacks(NamedTuple):
    """The hooks of several, by kind. The two that run in workers keep their Nones, to pair up."""

    ray_presubmit_cbs: list[Hook]
    ray_postsubmit_cbs: list[Hook]
    ray_pretask_cbs: list[Hook | None]
    ray_posttask_cbs: list[Hook | None]
    ray_postsubmit_all_cbs: list[Hook]
    ray_finish_cbs: list[Hook]


class RayDaskCallback(Callback):  # type: ignore[misc]
    """Dask's `Callback`, with the hooks of `RayCallback` as keywords or as methods `_ray_...`."""

    ray_active: ClassVar[set[RayCallback]] = set()

    def __init__(self, **hooks: Hook | None) -> None:
        for name in RayCallback._fields:
            if hook := hooks.pop(name, None):
                setattr(self, f"_{name}", hook)
        super().__init__(**hooks)

    @property
    def _ray_callback(self) -> RayCallback:
        return RayCallback(*[getattr(self, f"_{name}", None) for name in RayCallback._fields])

    def register(self) -> None:
        RayDaskCallback.ray_active.add(self._ray_callback)
        super().register()

    def unregister(self) -> None:
        RayDaskCallback.ray_active.discard(self._ray_callback)
        Callback.active.discard(self._callback)

    def __enter__(self) -> Self:
        self.register()
        return self

    def __exit__(self, *exception: object) -> None:
        self.unregister()


class ProgressBarCallback(RayDaskCallback):
    """Counts finished tasks on standard error. Dask's own bar would count submitted ones."""

    def __init__(self) -> None:
        super().__init__()
        self._pending: list[Any] = []

    def _ray_postsubmit(self, task: object, key: object, deps: object, object_ref: Any) -> None:
        self._pending.append(object_ref)

    def _ray_postsubmit_all(self, object_refs: object, dsk: object) -> None:
        pending, self._pending = self._pending, []
        total = len(pending)
        while pending:
            pending = skate.wait(pending, num_returns=len(pending), timeout=0.1)[1]
            done = total - len(pending)
            bar = f"\r[{'#' * (40 * done // total):40}] {done}/{total} tasks"
            print(bar, end="" if pending else "\n", file=sys.stderr, flush=True)


def unpack_ray_callbacks(cbs: Iterable[RayCallback | RayDaskCallback] | None) -> RayCallbacks:
    rows = [cb._ray_callback if isinstance(cb, RayDaskCallback) else cb for cb in cbs or ()]
    paired = ("ray_pretask", "ray_posttask")
    return RayCallbacks._make(
        [hook for row in rows if (hook := getattr(row, name)) or name in paired]
        for name in RayCallback._fields
    )


@contextlib.contextmanager
def local_ray_callbacks(callbacks: Iterable[Any] | None = None) -> Iterator[Iterable[Any]]:
    """Give the callbacks, or else the registered ones, which computations inside do not see."""
    if callbacks is not None:
        yield callbacks
        return
    active = RayDaskCallback.ray_active
    taken = set(active)
    active -= taken
    try:
        yield taken
    finally:
        active |= taken
