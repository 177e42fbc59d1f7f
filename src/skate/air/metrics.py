"""Reading, ranking and writing metrics: nested dicts, whose paths are spelt `outer/inner`."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

from skate.air.constants import AUTOMATIC_METRICS

Metrics = dict[str, Any]

SCALARS = frozenset({str, int, float, bool, type(None)})


def flatten(metrics: Mapping[Any, Any], prefix: str = "") -> Metrics:
    flat = {}
    for key, value in metrics.items():
        if isinstance(value, dict) and value:
            flat.update(flatten(value, f"{prefix}{key}/"))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def lookup(metrics: Mapping[str, Any], name: str) -> Any:
    """Return the value at a path, or None."""
    return metrics[name] if name in metrics else flatten(metrics).get(name)


def check_mode(mode: str | None, what: str = "mode") -> None:
    if mode not in ("min", "max"):
        raise ValueError(f"{what} is {mode!r}; use 'min' or 'max'")


def as_number(value: Any) -> float | None:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):  # The last is from tensors.
        return None


def score(value: Any, mode: str | None) -> float:
    """Return a number for which more is better. Nothing is worse than NaN, or than no number."""
    if (number := as_number(value)) is None or math.isnan(number):
        return -math.inf
    return number if mode == "max" else -number


def not_reported(name: str, seen: Iterable[str]) -> str:
    """Say that a metric is missing, and which ones there are."""
    import difflib

    names = sorted(set(seen))
    own = [each for each in names if each.partition("/")[0] not in AUTOMATIC_METRICS]
    close = difflib.get_close_matches(name, names, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return f"The metric {name!r} was not reported.{hint} Reported: {', '.join(own) or 'nothing'}"


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") and not callable(value) else str(value)


def _with_text_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _with_text_keys(item) for key, item in value.items()}
    return list(map(_with_text_keys, value)) if isinstance(value, list | tuple) else value


_encode = json.JSONEncoder(default=_plain, check_circular=False).encode


def to_json(value: Any) -> str:
    """Arrays become lists, and what else JSON lacks becomes text. NaN stays, as Python reads it."""
    try:
        return _encode(value)
    except TypeError:
        return _encode(_with_text_keys(value))
