"""The metric and mode that a scheduler or searcher ranks by: its own, or the experiment's."""

from typing import Any

from skate.air.metrics import check_mode
from skate.tune.result import DEFAULT_METRIC


class Objective:
    # Defaults for a subclass that does not call `__init__`. A searcher may have lists.
    _metric: Any = None
    _mode: Any = None

    def __init__(self, metric: Any = None, mode: Any = None) -> None:
        if mode is not None:
            for each in as_list(mode):
                check_mode(each)
        self._metric, self._mode = metric, mode

    @property
    def metric(self) -> Any:
        return self._metric

    @property
    def mode(self) -> Any:
        return self._mode

    def _adopt(self, metric: str | None, mode: str | None) -> None:
        for what, own, given in (("metric", self._metric, metric), ("mode", self._mode, mode)):
            if own and given and own != given and not isinstance(own, list):
                raise ValueError(
                    f"{type(self).__name__} has the {what} {own!r}, but the experiment has "
                    f"{given!r}; give it in one place"
                )
        self._mode = self._mode or mode
        self._metric = self._metric or metric or (DEFAULT_METRIC if self._mode else None)

    def _require(self) -> None:
        if not self._mode:
            raise ValueError(
                f"{type(self).__name__} needs a metric and a mode; give them to it or to TuneConfig"
            )


def as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
