"""A call's arguments as a payload, with the references among them set apart."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from skate.exceptions import (
    ObjectStoreFullError,
    RaySystemError,
)
from skate.runtime.object_ref import ObjectRef
from skate.runtime.references import Ref, stale_error
from skate.wire.packets import (
    Payload,
)

if TYPE_CHECKING:
    from skate.runtime.core import Core


_NO_KEYWORDS: dict[str, Any] = {}


def pack_arguments(
    core: "Core", name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Payload, Sequence[Ref], Sequence[Ref]]:
    """Return the payload, the references inside it, and the references that are arguments.

    The payload is the tuple of arguments or, if that is not all, a list of the arguments, the
    keyword arguments, and the places where the values of references go.
    """
    value: object = args
    dependencies: Sequence[Ref] = ()
    if kwargs or ObjectRef in map(type, args):
        value, dependencies = _take_out_refs(core, list(args), kwargs)
    try:
        parts = core.values.serialize(value)
    except Exception as error:
        raise _unpicklable(core, name, args, kwargs, error) from error
    if type(parts) is bytes:
        return parts, (), dependencies
    return (*core.values.pack_parts(parts), dependencies)  # type: ignore[arg-type]


def _take_out_refs(
    core: "Core", args: list[Any], kwargs: dict[str, Any]
) -> tuple[object, list[Ref]]:
    places: list[int | str] = []
    refs = []
    kwargs = kwargs.copy()
    holders: tuple[tuple[Any, Any], ...] = ((args, enumerate(args)), (kwargs, kwargs.items()))
    for holder, items in holders:
        for place, value in items:
            if type(value) is ObjectRef:
                if value._core is not core:
                    raise stale_error(value)
                holder[place] = None
                places.append(place)
                refs.append(value)
    return [args, kwargs, places], refs


def _unpicklable(
    core: "Core", name: str, args: tuple[Any, ...], kwargs: dict[str, Any], error: Exception
) -> Exception:
    if isinstance(error, RaySystemError | ObjectStoreFullError):
        return error
    culprit = "the arguments"
    for place, value in (*enumerate(args, 1), *kwargs.items()):
        try:
            core.values.serialize(value)
        except Exception:
            culprit = f"argument {place!r} (a {type(value).__qualname__})"
            break
    return TypeError(f"Cannot pickle {culprit} of {name}: {error}")


def place_arguments(packed: Any, values: list[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
    """Undo `pack_arguments`, given the values of the reference arguments."""
    if type(packed) is tuple:
        return packed, _NO_KEYWORDS
    args, kwargs, places = packed
    for place, value in zip(places, values, strict=True):
        (args if type(place) is int else kwargs)[place] = value
    return args, kwargs
