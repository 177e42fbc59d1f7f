"""Tasks, actors and shared objects for Python: a drop-in replacement for Ray.

Every name loads on first use, so that the node, and children of `skate run` that never use it, do
not pay for the rest.
"""

import importlib

from skate import version

TYPE_CHECKING = False

SCRIPT_MODE, WORKER_MODE = 0, 1
__commit__ = version.RAY_COMMIT

_NAMES_IN = {
    "skate.api.actor_class": ("get_actor", "kill", "method"),
    "skate.api.cluster": ("available_resources", "cluster_resources", "nodes"),
    "skate.api.decorator": ("remote",),
    "skate.api.logging_config": ("LoggingConfig",),
    "skate.api.objects": ("cancel", "get", "put", "wait"),
    "skate.api.runtime_context": ("get_gpu_ids", "get_runtime_context"),
    "skate.api.session": ("init", "is_initialized", "shutdown"),
    "skate.runtime.object_ref": ("ObjectID", "ObjectRef"),
    "skate.runtime.streams": ("DynamicObjectRefGenerator", "ObjectRefGenerator"),
    "skate.state.timeline": ("timeline",),
    "skate.wire.ids": (
        "ActorClassID",
        "ActorID",
        "FunctionID",
        "JobID",
        "NodeID",
        "PlacementGroupID",
        "TaskID",
        "UniqueID",
        "WorkerID",
    ),
}
_HOME_OF = {name: module for module, names in _NAMES_IN.items() for name in names}
_SUBMODULES = (
    "actor",
    "air",
    "autoscaler",
    "cloudpickle",
    "cluster_utils",
    "dag",
    "exceptions",
    "experimental",
    "job_config",
    "job_submission",
    "remote_function",
    "rllib",
    "runtime_context",
    "runtime_env",
    "serve",
    "state",
    "train",
    "tune",
    "types",
    "util",
    "workflow",
)

if TYPE_CHECKING:
    from skate import actor as actor
    from skate import air as air
    from skate import autoscaler as autoscaler
    from skate import cloudpickle as cloudpickle
    from skate import cluster_utils as cluster_utils
    from skate import dag as dag
    from skate import exceptions as exceptions
    from skate import experimental as experimental
    from skate import job_config as job_config
    from skate import job_submission as job_submission
    from skate import remote_function as remote_function
    from skate import rllib as rllib
    from skate import runtime_context as runtime_context
    from skate import runtime_env as runtime_env
    from skate import serve as serve
    from skate import train as train
    from skate import tune as tune
    from skate import types as types
    from skate import util as util
    from skate import workflow as workflow
    from skate.api.actor_class import get_actor as get_actor
    from skate.api.actor_class import kill as kill
    from skate.api.actor_class import method as method
    from skate.api.cluster import available_resources as available_resources
    from skate.api.cluster import cluster_resources as cluster_resources
    from skate.api.cluster import nodes as nodes
    from skate.api.decorator import remote as remote
    from skate.api.logging_config import LoggingConfig as LoggingConfig
    from skate.api.objects import cancel as cancel
    from skate.api.objects import get as get
    from skate.api.objects import put as put
    from skate.api.objects import wait as wait
    from skate.api.runtime_context import get_gpu_ids as get_gpu_ids
    from skate.api.runtime_context import get_runtime_context as get_runtime_context
    from skate.api.session import init as init
    from skate.api.session import is_initialized as is_initialized
    from skate.api.session import shutdown as shutdown
    from skate.runtime.object_ref import ObjectID as ObjectID
    from skate.runtime.object_ref import ObjectRef as ObjectRef
    from skate.runtime.streams import DynamicObjectRefGenerator as DynamicObjectRefGenerator
    from skate.runtime.streams import ObjectRefGenerator as ObjectRefGenerator
    from skate.state.timeline import timeline as timeline
    from skate.wire.ids import ActorClassID as ActorClassID
    from skate.wire.ids import ActorID as ActorID
    from skate.wire.ids import FunctionID as FunctionID
    from skate.wire.ids import JobID as JobID
    from skate.wire.ids import NodeID as NodeID
    from skate.wire.ids import PlacementGroupID as PlacementGroupID
    from skate.wire.ids import TaskID as TaskID
    from skate.wire.ids import UniqueID as UniqueID
    from skate.wire.ids import WorkerID as WorkerID

    __version__: str
else:
    __all__ = list(_HOME_OF)

    def __getattr__(name: str) -> object:
        if name in _HOME_OF:
            value = globals()[name] = getattr(importlib.import_module(_HOME_OF[name]), name)
            return value
        if name in _SUBMODULES:
            return importlib.import_module(f"skate.{name}")
        if name == "__version__":
            return importlib.import_module("skate.alias").reported_version()
        return importlib.import_module("skate.compat").attribute("skate", name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOME_OF, *_SUBMODULES})
