"""Values are logged where they arise, as entries, and reduced in the algorithm's process."""

import math
from typing import Any, NamedTuple

import numpy as np

Key = str | tuple[str, ...]
_OF_MANY: dict[str, Any] = {"mean": np.mean, "min": np.min, "max": np.max, "sum": np.sum}
_RUNNING = ("ema", "lifetime_sum", "item")


class Entry(NamedTuple):
    key: tuple[str, ...]
    value: Any
    reduce: str
    window: int | None
    ema_coeff: float


class MetricsLogger:
    def __init__(self) -> None:
        self._entries: list[Entry] = []

    def log_value(
        self,
        key: Key,
        value: Any,
        *,
        reduce: str | None = None,
        window: int | None = None,
        ema_coeff: float = 0.01,
    ) -> None:
        """Add to the metric `key`. With no window, all but the running kinds restart each time."""
        reduce = reduce or ("mean" if window else "ema")
        if reduce not in _OF_MANY and reduce not in _RUNNING:
            choices = ", ".join([*_OF_MANY, *_RUNNING])
            raise NotImplementedError(f"skate.rllib has no reduce={reduce!r}; it has {choices}")
        self._entries.append(Entry(_path(key), value, reduce, window, ema_coeff))

    def log_dict(self, values: dict[str, Any], *, key: Key = (), **how: Any) -> None:
        for name, value in values.items():
            if isinstance(value, dict):
                self.log_dict(value, key=(*_path(key), name), **how)
            else:
                self.log_value((*_path(key), name), value, **how)

    def take(self) -> list[Entry]:
        entries, self._entries = self._entries, []
        return entries


class Summary:
    """What is kept of the entries so far. `state` is plain data, for checkpoints."""

    def __init__(self) -> None:
        self.state: dict[tuple[str, ...], tuple[str, int | None, list[Any]]] = {}

    def add(self, entries: list[Entry]) -> None:
        for key, value, reduce, window, ema_coeff in entries:
            kept = self.state[key][2] if key in self.state else []
            if reduce in _OF_MANY or not kept:
                kept.append(value)
                if window:
                    del kept[:-window]
            elif reduce == "ema":
                kept[0] = kept[0] + ema_coeff * (value - kept[0])
            else:
                kept[0] = kept[0] + value if reduce == "lifetime_sum" else value
            self.state[key] = reduce, window, kept

    def close_iteration(self) -> dict[str, Any]:
        """Return the nested results, and forget what counts for one iteration only."""
        results: dict[str, Any] = {}
        for (*outer, name), (reduce, window, kept) in self.state.items():
            branch = results
            for part in outer:
                branch = branch.setdefault(part, {})
            if reduce in _RUNNING:
                branch[name] = kept[0]
                continue
            branch[name] = _OF_MANY[reduce](kept).item() if kept else _empty(reduce)
            if not window:
                kept.clear()
        return results


def _empty(reduce: str) -> float:
    return 0 if reduce == "sum" else math.nan


def _path(key: Key) -> tuple[str, ...]:
    return (key,) if isinstance(key, str) else tuple(key)
