"""Finds the nodes inside a value, and rebuilds the value with something else in their places.

Pickle does the walking, so a node is found in any container or object that could be an argument.
"""

import io
import pickle
import types
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from skate import ObjectRef, cloudpickle
from skate.actor import ActorHandle
from skate.objects.serialization import CUSTOM

N = TypeVar("N")

# These hold no nodes, and keep their identity in a rebuilt value.
_OPAQUE = (type, types.FunctionType, ObjectRef, ActorHandle)
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})


class _Slot:
    """Stands in a pickle for an object that was left out of it."""


class _Scanner(cloudpickle.CloudPickler):  # type: ignore[misc]
    def __init__(self, node_type: type) -> None:
        self.file = io.BytesIO()
        self.buffers: list[pickle.PickleBuffer] = []
        self.left_out: list[Any] = []
        self._types = (node_type, *_OPAQUE)
        super().__init__(self.file, protocol=5, buffer_callback=self.buffers.append)

    def reducer_override(self, value: Any) -> Any:
        if value is _Slot or not (isinstance(value, self._types) or type(value) in CUSTOM):
            return super().reducer_override(value)
        self.left_out.append(value)
        return _Slot, (len(self.left_out) - 1,)


class _Filler(pickle.Unpickler):
    slots: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _Slot.__name__):
            return self.slots.__getitem__
        return super().find_class(module, name)


class Template(Generic[N]):
    def __init__(self, value: Any, node_type: type[N]) -> None:
        self._value = value
        self._node_type = node_type
        self.nodes: list[N] = []
        if isinstance(value, node_type):
            self.nodes = [value]
        elif type(value) not in _SCALARS and not isinstance(value, _OPAQUE):
            scanner = _Scanner(node_type)
            try:
                scanner.dump(value)
            except Exception as error:
                kind = type(value).__qualname__
                raise TypeError(f"Cannot pickle the {kind} given to .bind(): {error}") from error
            self.nodes = [item for item in scanner.left_out if isinstance(item, node_type)]
            if self.nodes:
                self._scan = scanner.file.getvalue(), scanner.buffers, scanner.left_out

    def fill(self, replace: Callable[[N], Any]) -> Any:
        if not self.nodes:
            return self._value
        if self.nodes[0] is self._value:
            return replace(self._value)
        pickled, buffers, left_out = self._scan
        filler = _Filler(io.BytesIO(pickled), buffers=buffers)
        filler.slots = [replace(x) if isinstance(x, self._node_type) else x for x in left_out]
        return filler.load()
