"""What the cluster has: nodes, resources and named actors."""

from collections import Counter
from typing import Any

from skate.api import session
from skate.runtime import current
from skate.wire.messages import ActorNames, ListActors, ListNodes, Nodes
from skate.wire.shapes import as_floats


def nodes() -> list[dict[str, Any]]:
    return [
        {
            "NodeID": node.id,
            "Alive": node.alive,
            "alive": node.alive,
            "NodeManagerAddress": node.ip,
            "NodeManagerHostname": node.hostname,
            "NodeName": node.ip,
            "Resources": as_floats(node.resources.items()),
            "Labels": node.labels,
        }
        for node in _ask().nodes
    ]


def cluster_resources() -> dict[str, float]:
    total: Counter[str] = Counter()
    for node in _ask().nodes:
        if node.alive:
            total.update(node.resources)
    return as_floats(total.items())


def available_resources() -> dict[str, float]:
    """Return what no task or actor holds right now. A resource with none free is left out."""
    return as_floats(_ask().available.items())


def list_named_actors(all_namespaces: bool = False) -> list[Any]:
    core = session.core()
    names = core.link.ask(ActorNames, ListActors).names
    if all_namespaces:
        return [{"name": name, "namespace": namespace} for namespace, name in names]
    return [name for namespace, name in names if namespace == core.job.namespace]


def get_node_ip_address() -> str:
    return current.core.node.ip if current.core else "127.0.0.1"


def _ask() -> Nodes:
    return session.core().link.ask(Nodes, ListNodes)
