"""What a shape would take from a node, and how to say what it needs."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Final

from skate.wire.records import RESOURCE_PARTS, Amounts, NodeInfo, Pairs, Shape

NODE_ID_LABEL: Final = "ray.io/node-id"

# Every bundle has some of this and everything in one takes a little, even what needs nothing else.
_BUNDLE_HAS: Final = ("bundle", 1000 * RESOURCE_PARTS)
_BUNDLE_TAKES: Final = ("bundle", RESOURCE_PARTS // 1000)
_IN_BUNDLE = re.compile(r"(.*)_group_\d+_([0-9a-f]{36})", re.DOTALL)
_NODES_SHOWN: Final = 5
IN_BYTES: Final = ("memory", "object_store_memory")


def label_matches(value: str | None, condition: str) -> bool:
    """Test a label against `v`, `in(a,b)` or `exists()`, or one of those after a `!`."""
    if condition.startswith("!"):
        plain = condition.lstrip("!")
        return label_matches(value, plain) != (len(condition) - len(plain)) % 2
    if condition == "exists()":
        return value is not None
    if condition.startswith("in(") and condition.endswith(")"):
        return value in [choice.strip() for choice in condition[3:-1].split(",")]
    return value == condition


def selects(selector: Pairs, node: NodeInfo) -> bool:
    return all(label_matches(node.labels.get(key), condition) for key, condition in selector)


def fits(amounts: Amounts, room: Mapping[str, int]) -> bool:
    return all(room.get(name, 0) >= amount for name, amount in amounts)


def _in_bundle(amounts: Iterable[tuple[str, int]], group: str, index: int) -> Amounts:
    return tuple((f"{name}_group_{index}_{group}", amount) for name, amount in amounts)


def bundle_resources(amounts: Amounts, group: str, index: int) -> Amounts:
    """Return the new resources that a reserved bundle gives its node, named as Ray names them."""
    return _in_bundle((*amounts, _BUNDLE_HAS), group, index)


def is_kind(name: str, kind: str) -> bool:
    """Say whether a resource is `kind`, or a bundle's share of it."""
    return name == kind or name.startswith(kind + "_group_")


def ways_to_run(
    shape: Shape, total: Mapping[str, int], bundles: Mapping[str, Iterable[int]]
) -> dict[int, Amounts]:
    """Return what a shape would take from a node, for each bundle that could hold it (or -1)."""
    ways = {-1: shape.resources}
    if shape.group:
        ways = {
            index: _in_bundle((*shape.resources, _BUNDLE_TAKES), shape.group, index)
            for index in bundles.get(shape.group, ())
            if shape.bundle in (-1, index)
        }
    return {index: amounts for index, amounts in ways.items() if fits(amounts, total)}


def as_floats(resources: Iterable[tuple[str, int]]) -> dict[str, float]:
    """Return amounts as users see them, with a sum over each group's bundles."""
    parts: Counter[str] = Counter()
    for name, amount in resources:
        parts[name] += amount
        if match := _IN_BUNDLE.fullmatch(name):
            parts[f"{match[1]}_group_{match[2]}"] += amount
    return {name: amount / RESOURCE_PARTS for name, amount in parts.items()}


def describe_amounts(amounts: Iterable[tuple[str, int]]) -> str:
    shown = (
        f"{name!r}: {n / 2**30:.3g} GiB" if name in IN_BYTES else f"{name!r}: {n}"
        for name, n in as_floats(amounts).items()
    )
    return "{" + ", ".join(shown) + "}"


def describe_needs(amounts: Amounts, selectors: Iterable[Pairs]) -> str:
    labels = " or ".join(str(dict(selector)) for selector in selectors if selector)
    return describe_amounts(amounts) + f" and the labels {labels}" * bool(labels)


def describe_nodes(nodes: Iterable[NodeInfo], with_labels: bool) -> str:
    kinds: Counter[str] = Counter()
    for node in nodes:
        offer = describe_amounts(
            item for item in node.resources.items() if not item[0].startswith("node:")
        )
        kinds[f"{offer} and the labels {node.labels}" if with_labels else offer] += 1
    shown = [f"{count} with {kind}" for kind, count in kinds.most_common(_NODES_SHOWN)]
    more = "; and others" if len(kinds) > _NODES_SHOWN else ""
    return f"The nodes are: {'; '.join(shown)}{more}." if shown else "There are no nodes."
