"""Catches a misspelt metric at the first result."""

import logging
import os
from collections.abc import Iterable

from skate.air.constants import AUTOMATIC_METRICS
from skate.air.metrics import Metrics, as_number, flatten, not_reported

_SWITCH = "TUNE_DISABLE_STRICT_METRIC_CHECKING"


class Expectations:
    """A metric need not be in every result, only in the experiment's first."""

    def __init__(self, ranked_by: Iterable[str | None], stopped_by: Iterable[str | None]) -> None:
        is_strict = os.environ.get(_SWITCH, "0") == "0"
        self._required = set(filter(None, ranked_by)) if is_strict else set()
        # One of these may rightly come later, as an evaluation's score does.
        self._wanted = set(filter(None, stopped_by))

    def check(self, result: Metrics) -> None:
        if not self._required and not self._wanted:
            return
        flat = flatten(result)
        if result["done"] and result.keys() <= AUTOMATIC_METRICS:
            return
        for name in sorted(self._required):
            if name not in flat:
                raise ValueError(f"{not_reported(name, flat)}. If it comes later, set {_SWITCH}=1")
            if flat[name] is not None and as_number(flat[name]) is None:
                raise ValueError(f"The metric {name!r} is {flat[name]!r}; report a single number")
        for name in sorted(self._wanted - flat.keys()):
            logging.getLogger("skate.tune").warning(
                "A stopping rule cannot apply yet. %s", not_reported(name, flat)
            )
        self.waive()

    def waive(self) -> None:
        self._required, self._wanted = set(), set()
