"""What the cluster has, and what it is asked for."""

from collections import Counter
from typing import Any

from skate.api import session
from skate.api.placement_groups import describe_group
from skate.runtime import current
from skate.runtime.object_ref import ObjectRef
from skate.wire.control_messages import ActorNames, GetLoad, ListActors, Load
from skate.wire.packets import Packed, home_of, size_of
from skate.wire.records import Shape
from skate.wire.shapes import as_floats


def nodes() -> list[dict[str, Any]]:
    return [
        {
            "NodeID": node.info.id,
            "Alive": not node.info.death,
            "alive": not node.info.death,
            "DeathReasonMessage": node.info.death,
            "NodeManagerAddress": node.info.ip,
            "NodeManagerHostname": node.info.hostname,
            "NodeManagerPort": node.info.port,
            "NodeName": node.info.name or node.info.ip,
            "Resources": as_floats(node.total.items()),
            "Labels": node.info.labels,
        }
        for node in _load().nodes
    ]


def cluster_resources() -> dict[str, float]:
    return _sum([node.total for node in _load().nodes])


def available_resources() -> dict[str, float]:
    """Return what nothing holds right now. A resource with none free is left out."""
    return _sum([node.free for node in _load().nodes])


def cluster_load() -> dict[str, Any]:
    """Return, as of one moment, every living node's resources and all that waits for some."""
    load = _load()
    return {
        "nodes": {
            node.info.id: {
                "total": as_floats(node.total.items()),
                "free": as_floats(node.free.items()),
            }
            for node in load.nodes
            if not node.info.death
        },
        "waiting": [_demand(*item) for item in load.waiting],
        "infeasible": [_demand(*item) for item in load.infeasible],
        "pending_placement_groups": [describe_group(group, {}) for group in load.pending_groups],
    }


def list_named_actors(all_namespaces: bool = False) -> list[Any]:
    core = session.core()
    names = core.link.ask(ActorNames, ListActors).names
    if all_namespaces:
        return [{"name": name, "namespace": namespace} for namespace, name in names]
    return [name for namespace, name in names if namespace == core.job.namespace]


def get_node_ip_address() -> str:
    return current.core.node.ip if current.core else "127.0.0.1"


def _load() -> Load:
    core = session.core()
    core.journal.flush()
    return core.link.ask(Load, GetLoad)


def _sum(amounts: list[dict[str, int]]) -> dict[str, float]:
    total: Counter[str] = Counter()
    for of_one_node in amounts:
        total.update(of_one_node)
    return as_floats(total.items())


def _demand(shape: Shape, count: int) -> dict[str, Any]:
    return {
        "resources": as_floats(shape.resources),
        "label_selectors": [dict(selector) for selector in shape.selectors],
        "placement_group_id": shape.group or None,
        "count": count,
    }


def get_object_locations(
    obj_refs: list[ObjectRef[Any]], timeout_ms: int = -1
) -> dict[ObjectRef[Any], dict[str, Any]]:
    """Return the size of each ready object and, if it is in a store, the node that made it."""
    infos = {node.info.number: node.info for node in _load().nodes}
    locations = {}
    for ref in obj_refs:
        payload, node_ids = ref._payload, []
        size = size_of(payload or b"")
        if isinstance(payload, Packed):
            home = infos.get(home_of(payload.block))
            node_ids = [home.id] if home and not home.death else []
        locations[ref] = {"node_ids": node_ids, "object_size": size}
    return locations
