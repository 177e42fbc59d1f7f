"""Packs a batch of joblib's calls, storing a large argument once however many are given it."""

import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, chain, pairwise, repeat
from operator import itemgetter
from typing import Any, NamedTuple

import skate

Call = tuple[Callable[..., Any], Sequence[Any], dict[str, Any]]

_LARGE = 100 * 1024  # From here on, a value goes to shared memory anyway.
_REMEMBERED = 8  # Bounds what a stream of different large arguments keeps alive.
_ALWAYS_SMALL = {bool, float, int, type(None)}


class _Slot(NamedTuple):
    place: int


class Columns(NamedTuple):
    """Calls by column, which pickle several times faster than a tuple and a dict for each."""

    functions: list[Callable[..., Any]]
    counts: list[int]  # How many of the values are each call's.
    values: list[Any]
    keywords: list[dict[str, Any]]  # Empty if no call has any.

    def swapping(self, swap: Callable[[Any], Any]) -> "Columns":
        keywords = [{name: swap(value) for name, value in given.items()} for given in self.keywords]
        return self._replace(values=list(map(swap, self.values)), keywords=keywords)


class Packer:
    def __init__(self) -> None:
        # By id, most recently used last. Holding the value keeps its id from being reused.
        self._stored: dict[int, tuple[object, Any]] = {}

    def pack(self, calls: list[Call]) -> tuple[Columns, list[Any]]:
        """Return the calls with slots for their large arguments, and a reference for each slot."""
        functions, args, keywords = (list(map(itemgetter(part), calls)) for part in range(3))
        keywords = keywords if any(keywords) else []
        values = list(chain.from_iterable(args))
        columns = Columns(functions, list(map(len, args)), values, keywords)
        arguments = values + [value for given in keywords for value in given.values()]
        if _ALWAYS_SMALL.issuperset(map(type, arguments)):
            return columns, []
        distinct = dict(zip(map(id, arguments), arguments, strict=True))
        large = [key for key, value in distinct.items() if key in self._stored or _is_large(value)]
        if not large:
            return columns, []
        slots = {key: _Slot(place) for place, key in enumerate(large)}
        refs = [self._store(distinct[key]) for key in large]
        return columns.swapping(lambda value: slots.get(id(value), value)), refs

    def _store(self, value: object) -> Any:
        entry = self._stored.pop(id(value), None) or (value, skate.put(value))
        self._stored[id(value)] = entry
        if len(self._stored) > _REMEMBERED:
            del self._stored[next(iter(self._stored))]
        return entry[1]


def unpack(columns: Columns, large: Sequence[object]) -> Iterator[Call]:
    if large:
        columns = columns.swapping(lambda it: large[it.place] if type(it) is _Slot else it)
    functions, counts, values, keywords = columns
    args = (values[start:end] for start, end in pairwise(accumulate(counts, initial=0)))
    return zip(functions, args, keywords or repeat({}), strict=False)


def _is_large(value: Any) -> bool:
    # A sparse matrix, like a view of an array, does not count the memory that it points to.
    holder = getattr(value, "data", None) if hasattr(type(value), "nnz") else value
    size = holder.nbytes if holder is not None and hasattr(type(holder), "nbytes") else None
    return (size if isinstance(size, int) else sys.getsizeof(value)) >= _LARGE
