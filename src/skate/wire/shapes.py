"""Whether a node can ever hold a shape, and how to say what a shape needs."""

from collections.abc import Iterable

from skate.wire.messages import RESOURCE_PARTS, NodeInfo, Pairs, Shape

NODE_ID_LABEL = "ray.io/node-id"


def label_matches(value: str | None, condition: str) -> bool:
    """Test a label against `v`, `in(a,b)` or `exists()`, or one of those after a `!`."""
    if condition.startswith("!"):
        return not label_matches(value, condition[1:])
    if condition == "exists()":
        return value is not None
    if condition.startswith("in(") and condition.endswith(")"):
        return value in [choice.strip() for choice in condition[3:-1].split(",")]
    return value == condition


def selects(selector: Pairs, node: NodeInfo) -> bool:
    return all(label_matches(node.labels.get(key), condition) for key, condition in selector)


def is_feasible(shape: Shape, node: NodeInfo) -> bool:
    return all(node.resources.get(name, 0) >= amount for name, amount in shape.resources) and (
        not shape.selectors or any(selects(selector, node) for selector in shape.selectors)
    )


def as_floats(resources: Iterable[tuple[str, int]]) -> dict[str, float]:
    return {name: amount / RESOURCE_PARTS for name, amount in resources}


def explain_infeasible(what: str, shape: Shape, nodes: Iterable[NodeInfo]) -> str:
    needs, offers = str(as_floats(shape.resources)), []
    if shape.selectors:
        needs += " and labels " + " or ".join(str(dict(selector)) for selector in shape.selectors)
    for node in nodes:
        offer = str(as_floats(node.resources.items()))
        offers.append(f"{offer} and labels {node.labels}" if shape.selectors else offer)
    return f"No node can run {what}. It needs {needs}; the nodes have: {'; '.join(offers)}."
