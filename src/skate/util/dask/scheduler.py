"""Submits a Dask graph, whole and without waiting, with references in place of values.

Dask's own serial scheduler walks a twin of the graph in which each task submits the real one. That
gives Dask's order, its callbacks, and the release of each reference after its last use.
"""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import dask
from dask._task_spec import convert_legacy_graph
from dask.core import flatten
from dask.local import get_sync
from dask.task_spec import Alias, DataNode, Task, TaskRef

import skate
from skate.util.dask.callbacks import RayCallbacks, local_ray_callbacks, unpack_ray_callbacks
from skate.util.dask.tasks import dask_task

Options = dict[str, Any]


class _Scheduler:
    """A function with a `persist` method, to which Dask hands `persist` calls."""

    def __call__(
        self,
        dsk: Any,
        keys: Any,
        *,
        ray_remote_args: Options | None = None,
        ray_callbacks: Iterable[Any] | None = None,
        ray_persist: bool = False,
        **settings: Any,
    ) -> Any:
        """Return the values of `keys`, which may be nested lists, or else their references."""
        annotations = dask.get_annotations()
        by_key = _annotations_by_key(dsk)
        if any("resources" in given for given in (settings, annotations, by_key)):
            raise ValueError("Give resources as ray_remote_args={'resources': {...}}")
        shared = (ray_remote_args or {}) | annotations.get("ray_remote_args", {})
        graph = convert_legacy_graph(dsk if isinstance(dsk, Mapping) else dsk.__dask_graph__())
        with local_ray_callbacks(ray_callbacks) as callbacks:
            hooks = unpack_ray_callbacks(callbacks)
            submitter = _Submitter(hooks, shared, by_key.get("ray_remote_args", {}))
            twin = {key: submitter.twin_of(key, node) for key, node in graph.items()}
            result = get_sync(twin, keys, callbacks=settings.get("callbacks"))
            for hook in hooks.ray_postsubmit_all_cbs:
                hook(result, graph)
            if not ray_persist:
                refs = list(flatten([result], container=tuple)) if type(keys) is list else [result]
                result = _shaped_like(keys, iter(skate.get(refs)))
            for hook in hooks.ray_finish_cbs:
                hook(result)
        return result

    def persist(self, collections: Iterable[Any], **settings: Any) -> Any:
        return ray_dask_persist(*collections, **settings)


class _Submitter:
    def __init__(self, hooks: RayCallbacks, shared: Options, own: Mapping[Any, Options]) -> None:
        self._hooks = hooks
        self._in_worker = list(zip(hooks.ray_pretask_cbs, hooks.ray_posttask_cbs, strict=True))
        self._task = dask_task.options(**shared)
        self._own_options = own

    def twin_of(self, key: Any, node: Any) -> Any:
        if isinstance(node, Alias):
            return node
        if isinstance(node, DataNode):
            return Task(key, partial(_as_ref, node.value))
        needed = list(node.dependencies)
        return Task(key, partial(self._submit, key, node, needed), *map(TaskRef, needed))

    def _submit(self, key: Any, node: Any, needed: list[Any], *refs: Any) -> Any:
        deps = dict(zip(needed, refs, strict=True))
        answers = [hook(node, key, deps) for hook in self._hooks.ray_presubmit_cbs]
        for answer in answers:
            if answer is not None:
                return _as_ref(answer)
        own = self._own_options.get(key)
        task = self._task.options(**own) if own else self._task
        ref = task.remote(node, key, self._in_worker, needed, *refs)
        for hook in self._hooks.ray_postsubmit_cbs:
            hook(node, key, deps, ref)
        return ref


def _as_ref(value: object) -> Any:
    return value if isinstance(value, skate.ObjectRef) else skate.put(value)


def _shaped_like(keys: Any, values: Any) -> Any:
    return tuple(_shaped_like(key, values) for key in keys) if type(keys) is list else next(values)


def _annotations_by_key(dsk: Any) -> dict[str, dict[Any, Any]]:
    if hasattr(dsk, "__dask_annotations__"):
        return dict(dsk.__dask_annotations__())
    found: dict[str, dict[Any, Any]] = {}
    for layer in getattr(dsk, "layers", {}).values():
        for name, value in (layer.annotations or {}).items():
            found.setdefault(name, {}).update(dict.fromkeys(layer, value))
    return found


# Submitting is too quick to need threads, so the two are one.
ray_dask_get = ray_dask_get_sync = _Scheduler()


def ray_dask_persist(*collections: Any, **settings: Any) -> Any:
    """`dask.persist` on the cluster: it returns at once, and the collections hold references."""
    settings["scheduler"] = partial(ray_dask_get, ray_persist=True)
    return dask.persist(*collections, **settings)


def enable_dask_on_ray(shuffle: str | None = "tasks", use_shuffle_optimization: bool = True) -> Any:
    """Make this Dask's scheduler, from now on or for a `with` block.

    Shuffling by tasks, unlike by disk, works between nodes. Dask optimizes shuffles by itself.
    """
    return dask.config.set({"scheduler": ray_dask_get, "dataframe.shuffle.method": shuffle})


def disable_dask_on_ray() -> Any:
    return dask.config.set({"scheduler": None, "dataframe.shuffle.method": None})


def dataframe_optimize(dsk: Any, keys: Any, **settings: Any) -> Any:
    """For programs that put this in Dask's configuration; data frames now optimize themselves."""
    return dsk
