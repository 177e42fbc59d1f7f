"""Utilities built on tasks and actors. Most load on first use."""

import importlib
from typing import TYPE_CHECKING

from skate import compat
from skate.api.cluster import cluster_load, get_node_ip_address, list_named_actors
from skate.api.serializers import deregister_serializer, register_serializer

# Not on first use: importing the module later would hide the function of the same name.
from skate.util.placement_group import (
    get_current_placement_group,
    get_placement_group,
    placement_group,
    placement_group_table,
    remove_placement_group,
)

__all__ = [
    "ActorPool",
    "Executor",
    "as_completed",
    "cluster_load",
    "deregister_serializer",
    "disable_log_once_globally",
    "enable_periodic_logging",
    "get_current_placement_group",
    "get_node_ip_address",
    "get_placement_group",
    "inspect_serializability",
    "list_named_actors",
    "log_once",
    "map_unordered",
    "placement_group",
    "placement_group_table",
    "register_serializer",
    "remove_placement_group",
]

_HOME_OF = {
    "ActorPool": "skate.util.actor_pool",
    "Executor": "skate.util.executor",
    "as_completed": "skate.util.helpers",
    "disable_log_once_globally": "skate.util.debug",
    "enable_periodic_logging": "skate.util.debug",
    "inspect_serializability": "skate.util.check_serialize",
    "log_once": "skate.util.debug",
    "map_unordered": "skate.util.helpers",
}
_SUBMODULES = (
    "accelerators",
    "actor_pool",
    "annotations",
    "check_serialize",
    "collective",
    "dask",
    "debug",
    "helpers",
    "joblib",
    "metrics",
    "multiprocessing",
    "queue",
    "scheduling_strategies",
    "state",
    "task_table",
)

if TYPE_CHECKING:
    from skate.util import metrics as metrics
    from skate.util import scheduling_strategies as scheduling_strategies
    from skate.util.actor_pool import ActorPool
    from skate.util.check_serialize import inspect_serializability
    from skate.util.debug import disable_log_once_globally, enable_periodic_logging, log_once
    from skate.util.executor import Executor
    from skate.util.helpers import as_completed, map_unordered
else:

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _HOME_OF:
            return compat.attribute(__name__, name)
        value = globals()[name] = getattr(importlib.import_module(_HOME_OF[name]), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOME_OF, *_SUBMODULES})
