"""What the loops ask of their run. All ranks ask the same kind, and get one answer together."""

from dataclasses import dataclass
from typing import Any, ClassVar

from skate.air.metrics import Metrics


@dataclass
class Request:
    # Completes "Rank 3 ...".
    doing: ClassVar[str]


@dataclass
class Report(Request):
    """Answered by None if no rank has a checkpoint, and otherwise by an `Upload`."""

    doing = "called report()"
    metrics: Metrics
    # Those of its checkpoint, or None if it has none.
    files: list[str] | None
    name: str | None


@dataclass
class Upload:
    name: str
    # The files that are this rank's to write, or None if it has no part.
    files: list[str] | None


@dataclass
class Uploaded(Request):
    """Answered by the committed checkpoint with its metrics, and those that it displaced."""

    doing = "stored its part of a checkpoint"


@dataclass
class Barrier(Request):
    doing = "called barrier()"


@dataclass
class Broadcast(Request):
    doing = "called broadcast_from_rank_zero()"
    value: Any


@dataclass
class Finished(Request):
    doing = "returned from the loop"
    value: Any
