"""Ray's private and legacy names, as far as libraries built on Ray use them.

`_MODULES` lists each module path with its names. The alias serves them to `import`, and `skate` and
`skate.util` serve them as attributes. Every failed look-up in those packages comes here, so nothing
is loaded before a name in the table is asked for.
"""

from __future__ import annotations

import sys

import skate
from skate.alias.missing import explanation, missing_attribute

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any, NoReturn
else:
    ModuleType = type(sys)


class Worker:
    """This process, as `global_worker` and the runtime context's `worker` describe it."""

    @property
    def mode(self) -> int | None:
        from skate.runtime import current

        if not self.connected:
            return None
        return skate.WORKER_MODE if current.executor else skate.SCRIPT_MODE

    @property
    def connected(self) -> bool:
        return skate.is_initialized()

    def check_connected(self) -> None:
        if not self.connected:
            raise skate.exceptions.RaySystemError("No runtime is running; call init first")

    @property
    def node_ip_address(self) -> str:
        return skate.util.get_node_ip_address()

    @property
    def namespace(self) -> str:
        return skate.get_runtime_context().namespace

    @property
    def worker_id(self) -> bytes:
        return bytes.fromhex(skate.get_runtime_context().get_worker_id())

    @property
    def current_job_id(self) -> skate.JobID:
        return skate.get_runtime_context().job_id

    @property
    def current_node_id(self) -> skate.NodeID:
        return skate.get_runtime_context().node_id

    @property
    def current_task_id(self) -> skate.TaskID:
        return skate.get_runtime_context().task_id or skate.TaskID.nil()

    @property
    def actor_id(self) -> skate.ActorID:
        return skate.get_runtime_context().actor_id or skate.ActorID.nil()


global_worker = Worker()


class _Client:
    """Ray Client, which libraries ask about to learn that the driver is outside the cluster."""

    def is_connected(self) -> bool:
        return False


class Dataset:
    """Lets `isinstance` and annotations name Ray Data's class. It has no instances."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise NotImplementedError(explanation("ray.data.Dataset"))


def free(object_refs: Any, local_only: bool = False) -> None:
    """Only a hint here: a value goes with its last reference, and is readable until then."""
    refs = object_refs if isinstance(object_refs, list) else [object_refs]
    if not all(isinstance(ref, skate.ObjectRef) for ref in refs):
        raise TypeError("free takes an ObjectRef or a list of them")


def current_node_id() -> str:
    """Despite the name, this is the resource that only this node has."""
    return f"node:{skate.util.get_node_ip_address()}"


def node_ids() -> list[str]:
    return [f"node:{node['NodeManagerAddress']}" for node in skate.nodes() if node["Alive"]]


def actors(actor_id: str) -> dict[str, Any]:
    """Where one actor runs, going by its calls in the task table; empty if it has made none."""
    from skate.api.task_table import list_tasks

    for call in list_tasks(actor_id=actor_id):
        if call.node_id:
            return {"ActorID": actor_id, "JobID": call.job_id, "Address": {"NodeID": call.node_id}}
    return {}


def available_resources_per_node() -> dict[str, dict[str, float]]:
    return {id: node["free"] for id, node in skate.util.cluster_load()["nodes"].items()}


def total_resources_per_node() -> dict[str, dict[str, float]]:
    return {id: node["total"] for id, node in skate.util.cluster_load()["nodes"].items()}


def get_resource_ids() -> dict[str, list[tuple[int, float]]]:
    assigned = skate.get_runtime_context().get_assigned_resources()
    return {name: [(0, amount)] for name, amount in assigned.items()}


def get_dashboard_url() -> str | None:
    return skate.init(ignore_reinit_error=True).dashboard_url if skate.is_initialized() else None


def _public(names: str) -> dict[str, object]:
    return {name: getattr(skate, name) for name in names.split()}


def _worker() -> dict[str, object]:
    return {
        **_public("SCRIPT_MODE WORKER_MODE cancel get get_actor get_gpu_ids init is_initialized"),
        **_public("kill put remote shutdown wait"),
        "Worker": Worker,
        "global_worker": global_worker,
        "get_dashboard_url": get_dashboard_url,
        "get_resource_ids": get_resource_ids,
    }


def _state() -> dict[str, object]:
    own = (
        actors,
        available_resources_per_node,
        current_node_id,
        node_ids,
        total_resources_per_node,
    )
    return _public("available_resources cluster_resources nodes") | {f.__name__: f for f in own}


def _constants() -> dict[str, object]:
    return {
        "DEFAULT_DASHBOARD_PORT": 8265,
        "DEFAULT_PORT": 6379,
        "ID_SIZE": skate.ObjectRef.size(),
        "RAY_ADDRESS_ENVIRONMENT_VARIABLE": "RAY_ADDRESS",
        "RAY_NAMESPACE_ENVIRONMENT_VARIABLE": "RAY_NAMESPACE",
        "REDIS_DEFAULT_PASSWORD": "",
        "REDIS_DEFAULT_USERNAME": "",
    }


def _option_tables() -> dict[str, object]:
    """Libraries look for a key here to learn whether an option exists."""
    from skate.api import options

    tables = {"task_options": options.TASK, "actor_options": options.ACTOR}
    return {**tables, "valid_options": options.TASK | options.ACTOR}


def _data() -> dict[str, object]:
    def lacking(name: str) -> Callable[..., NoReturn]:
        def refuse(*args: object, **kwargs: object) -> NoReturn:
            raise NotImplementedError(explanation(f"ray.data.{name}"))

        return refuse

    sources = "arrow arrow_refs dask huggingface items modin numpy numpy_refs pandas pandas_refs"
    formats = "binary_files csv datasource images json numpy parquet sql text"
    names = [f"from_{name}" for name in sources.split()] + [f"read_{f}" for f in formats.split()]
    return {"Dataset": Dataset} | {name: lacking(name) for name in [*names, "range"]}


_MODULES: dict[str, Callable[[], dict[str, object]]] = {
    "ray._common": dict,
    "ray._common.ray_option_utils": _option_tables,
    "ray._private": dict,
    "ray._private.internal_api": lambda: {"free": free},
    "ray._private.ray_constants": _constants,
    "ray._private.ray_option_utils": _option_tables,
    "ray._private.services": lambda: {"get_node_ip_address": skate.util.get_node_ip_address},
    "ray._private.state": _state,
    "ray._private.worker": _worker,
    "ray._raylet": lambda: _public(
        "ActorID DynamicObjectRefGenerator JobID NodeID ObjectRef ObjectRefGenerator "
        "PlacementGroupID TaskID WorkerID"
    ),
    "ray.data": _data,
    "ray.data.dataset": lambda: {"Dataset": Dataset},
    "ray.internal": lambda: {"free": free},
    "ray.internal.internal_api": lambda: {"free": free},
    "ray.ray_constants": _constants,
    "ray.util.client": lambda: {"ray": _Client()},
    "ray.worker": _worker,
}
_made: dict[str, ModuleType] = {}


class _Module(ModuleType):
    def __getattr__(self, name: str) -> object:
        return attribute(self.__name__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return module, (self.__name__,)


def provides(path: str) -> bool:
    return path in _MODULES


def module(path: str) -> ModuleType:
    if path not in _made:
        made = _Module(path)
        vars(made).update(_MODULES[path](), __path__=[])
        _made.setdefault(path, made)
    return _made[path]


def attribute(package: str, name: str) -> object:
    """Return what Ray has under a name that `package` lacks, or raise the error that says so."""
    path = ".".join(["ray", *package.split(".")[1:], name])
    if path == "ray.logger":
        import logging

        return logging.getLogger("ray")
    return module(path) if provides(path) else missing_attribute(package, name)
