"""Utilities built on tasks and actors. Each loads on first use."""

import importlib
from typing import TYPE_CHECKING

from skate.alias import missing_attribute

__all__ = ["ActorPool", "get_node_ip_address", "list_named_actors"]

_HOME_OF = {
    "ActorPool": "skate.util.actor_pool",
    "get_node_ip_address": "skate.api.cluster",
    "list_named_actors": "skate.api.cluster",
}
_SUBMODULES = ("actor_pool", "multiprocessing", "queue", "scheduling_strategies")

if TYPE_CHECKING:
    from skate.api.cluster import get_node_ip_address, list_named_actors
    from skate.util.actor_pool import ActorPool
else:

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _HOME_OF:
            missing_attribute(__name__, name)
        value = globals()[name] = getattr(importlib.import_module(_HOME_OF[name]), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOME_OF, *_SUBMODULES})
