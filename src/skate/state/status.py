"""A cluster's load as people read it, for `skate status` and the dashboard."""

from collections import Counter
from collections.abc import Iterable

import msgspec

from skate.wire.control_messages import Load, NodeLoad
from skate.wire.records import RESOURCE_PARTS, Shape
from skate.wire.shapes import as_floats


class Usage(msgspec.Struct):
    used: float
    total: float


class Node(msgspec.Struct):
    id: str
    ip: str
    name: str
    head: bool
    alive: bool
    death: str
    labels: dict[str, str]
    resources: dict[str, Usage]


class Demand(msgspec.Struct):
    count: int
    resources: dict[str, float]
    label_selectors: list[dict[str, str]]
    placement_group: str


class PendingGroup(msgspec.Struct):
    id: str
    name: str
    strategy: str
    bundles: list[dict[str, float]]


class Status(msgspec.Struct):
    address: str
    nodes: list[Node]
    resources: dict[str, Usage]
    waiting: list[Demand]
    infeasible: list[Demand]
    pending_groups: list[PendingGroup]


def summarize(address: str, load: Load) -> Status:
    nodes = [_node(node) for node in load.nodes if not node.info.serves_one_driver]
    groups = [
        PendingGroup(spec.id, spec.name, spec.strategy, list(map(as_floats, spec.bundles)))
        for spec in (group.spec for group in load.pending_groups)
    ]
    waiting, infeasible = _demand(load.waiting), _demand(load.infeasible)
    return Status(address, nodes, _use(load.nodes), waiting, infeasible, groups)


def _node(load: NodeLoad) -> Node:
    info = load.info
    name, alive = info.name or info.hostname, not info.death
    return Node(info.id, info.ip, name, info.is_head, alive, info.death, info.labels, _use([load]))


def _use(nodes: Iterable[NodeLoad]) -> dict[str, Usage]:
    """Sum the nodes' own resources. What a placement group has reserved counts as used."""
    total: Counter[str] = Counter()
    free: Counter[str] = Counter()
    for node in nodes:
        if not node.info.death:
            total.update(node.info.resources)
            free.update(node.free)
    return {
        name: Usage((amount - free[name]) / RESOURCE_PARTS, amount / RESOURCE_PARTS)
        for name, amount in sorted(total.items())
        if amount and not name.startswith("node:")
    }


def _demand(shapes: Iterable[tuple[Shape, int]]) -> list[Demand]:
    counts: Counter[Shape] = Counter()
    for shape, count in shapes:  # Some differ only in what is not shown.
        counts[Shape(shape.resources, selectors=shape.selectors, group=shape.group)] += count
    return [
        Demand(count, as_floats(s.resources), [dict(each) for each in s.selectors if each], s.group)
        for s, count in counts.most_common()
    ]
