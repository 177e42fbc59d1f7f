"""Ways to pickle classes that cannot do so by themselves."""

from collections.abc import Callable
from typing import Any, TypeVar

from skate.objects.serialization import CUSTOM

T = TypeVar("T")


def register_serializer(
    cls: type[T], *, serializer: Callable[[T], Any], deserializer: Callable[[Any], T]
) -> None:
    """Use these for instances of exactly this class, in what this process sends or stores."""
    if not isinstance(cls, type) or not callable(serializer) or not callable(deserializer):
        raise TypeError("register_serializer takes a class, and two functions")
    CUSTOM[cls] = (serializer, deserializer)


def deregister_serializer(cls: type) -> None:
    CUSTOM.pop(cls, None)
