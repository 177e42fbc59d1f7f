"""Scheduling strategies, which say on what nodes a task or actor may run."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from skate.wire.ids import NodeID
from skate.wire.records import Pairs


@dataclasses.dataclass
class PlacementGroupSchedulingStrategy:
    placement_group: Any
    placement_group_bundle_index: int = -1
    placement_group_capture_child_tasks: bool | None = None


@dataclasses.dataclass
class NodeAffinitySchedulingStrategy:
    node_id: str
    soft: bool
    _spill_on_unavailable: bool = False
    _fail_on_unavailable: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.node_id, str):
            self.node_id = self.node_id.hex()
        try:
            NodeID.from_hex(self.node_id)
        except ValueError:
            raise ValueError(f"node_id is {self.node_id!r}; use a NodeID from nodes()") from None


class _OneOf:
    def __init__(self, *values: str) -> None:
        if not values or not all(isinstance(value, str) for value in values):
            raise ValueError(f"{type(self).__name__} takes one or more strings, not {values!r}")
        self.values = list(values)


class In(_OneOf):
    def __str__(self) -> str:
        return f"in({','.join(self.values)})"


class NotIn(_OneOf):
    def __str__(self) -> str:
        return f"!in({','.join(self.values)})"


class Exists:
    def __str__(self) -> str:
        return "exists()"


class DoesNotExist:
    def __str__(self) -> str:
        return "!exists()"


Condition = In | NotIn | Exists | DoesNotExist


class NodeLabelSchedulingStrategy:
    def __init__(
        self, hard: Mapping[str, Condition] | None, *, soft: Mapping[str, Condition] | None = None
    ) -> None:
        if not hard and not soft:
            raise ValueError("NodeLabelSchedulingStrategy needs `hard` or `soft` conditions")
        self.hard = _as_selector(hard or {})
        self.soft = _as_selector(soft or {})


def _as_selector(conditions: Mapping[str, Condition]) -> Pairs:
    for key, condition in conditions.items():
        if not isinstance(key, str) or not isinstance(condition, Condition):
            raise ValueError(
                f"The label {key!r} has the condition {condition!r}; "
                "use In, NotIn, Exists or DoesNotExist"
            )
    return tuple((key, str(condition)) for key, condition in conditions.items())


SchedulingStrategyT = (
    None
    | str
    | PlacementGroupSchedulingStrategy
    | NodeAffinitySchedulingStrategy
    | NodeLabelSchedulingStrategy
)
