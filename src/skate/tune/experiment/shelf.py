"""Pickling that leaves out the objects of the search space, and refers to them by their place.

A data set in `param_space` is thus stored once, not with every result, and a restored experiment
can be given new objects in place of those that did not last, such as object references.
"""

import io
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle

from skate.air.metrics import SCALARS
from skate.tune.search.sample import Categorical, Domain
from skate.tune.trees import Path, is_grid, leaves, name_of


def objects_in(space: Any, place: Path = ()) -> Iterator[tuple[str, Any]]:
    for path, leaf in leaves(space, place):
        if is_grid(leaf):
            yield from objects_in(list(leaf["grid_search"]), path)
        elif isinstance(leaf, Categorical):
            yield from objects_in(leaf.categories, path)
        elif type(leaf) not in SCALARS and not isinstance(leaf, Domain):
            yield name_of(path), leaf


def from_shelf(place: str) -> Any:
    """Stands in a pickle for the lookup that `loads` is given."""
    raise NotImplementedError


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    places: dict[int, str]

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self.places:
            return from_shelf, (self.places[id(value)],)
        return super().reducer_override(value)


def dumps(value: Any, places: dict[int, str]) -> bytes:
    pickler = _Pickler(buffer := io.BytesIO(), protocol=5)
    pickler.places = places
    pickler.dump(value)
    return buffer.getvalue()


class _Unpickler(pickle.Unpickler):
    find_object: Callable[[str], Any]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, from_shelf.__name__):
            return self.find_object
        return super().find_class(module, name)


def loads(data: bytes, find_object: Callable[[str], Any]) -> Any:
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.find_object = find_object
    return unpickler.load()
