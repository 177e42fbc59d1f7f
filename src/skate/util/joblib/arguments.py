"""Stores a large argument once, however many of joblib's calls are given it."""

import sys
from collections.abc import Callable, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

import skate

Call = tuple[Callable[..., Any], Sequence[Any], dict[str, Any]]

_LARGE = 100 * 1024  # From here on, a value goes to shared memory anyway.
_REMEMBERED = 8  # Bounds what a stream of different large arguments keeps alive.
_ALWAYS_SMALL = {bool, float, int, type(None)}


class _Slot(NamedTuple):
    place: int


class LargeArguments:
    def __init__(self) -> None:
        # By id, most recently used last. Holding the value keeps its id from being reused.
        self._stored: dict[int, tuple[object, Any]] = {}

    def take_out(self, calls: list[Call]) -> tuple[list[Call], list[Any]]:
        """Return the calls with slots for their large arguments, and a reference for each slot."""
        arguments = list(chain.from_iterable(map(itemgetter(1), calls)))
        for keywords in filter(None, map(itemgetter(2), calls)):
            arguments += keywords.values()
        if _ALWAYS_SMALL.issuperset(map(type, arguments)):
            return calls, []
        distinct = dict(zip(map(id, arguments), arguments, strict=True))
        large = [key for key, value in distinct.items() if key in self._stored or _is_large(value)]
        if not large:
            return calls, []
        slots = {key: _Slot(place) for place, key in enumerate(large)}
        refs = [self._store(distinct[key]) for key in large]
        return _replace(calls, lambda value: slots.get(id(value), value)), refs

    def _store(self, value: object) -> Any:
        entry = self._stored.pop(id(value), None) or (value, skate.put(value))
        self._stored[id(value)] = entry
        if len(self._stored) > _REMEMBERED:
            del self._stored[next(iter(self._stored))]
        return entry[1]


def put_back(calls: list[Call], values: Sequence[object]) -> list[Call]:
    return _replace(calls, lambda value: values[value.place] if type(value) is _Slot else value)


def _replace(calls: list[Call], swap: Callable[[Any], Any]) -> list[Call]:
    return [
        (function, tuple(map(swap, args)), {name: swap(value) for name, value in kwargs.items()})
        for function, args, kwargs in calls
    ]


def _is_large(value: Any) -> bool:
    # A sparse matrix, like a view of an array, does not count the memory that it points to.
    holder = getattr(value, "data", None) if hasattr(type(value), "nnz") else value
    size = holder.nbytes if holder is not None and hasattr(type(holder), "nbytes") else None
    return (size if isinstance(size, int) else sys.getsizeof(value)) >= _LARGE
