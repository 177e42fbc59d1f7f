"""`put`, `get`, `wait` and `cancel`."""

import math
import pickle
from collections.abc import Sequence
from itertools import compress, count, islice
from operator import attrgetter
from typing import Any, TypeVar, overload

from skate.api import session
from skate.exceptions import RayError
from skate.runtime import current
from skate.runtime.calls import Call
from skate.runtime.lines import ActorLine
from skate.runtime.object_ref import BORROWED, FETCHED, ObjectRef
from skate.runtime.streams import ObjectRefGenerator
from skate.runtime.values import unreadable

T = TypeVar("T")
W = TypeVar("W", bound=ObjectRef[Any] | ObjectRefGenerator[Any])

_payload_of = attrgetter("_payload")
_ONLY_REFS = {ObjectRef}


def put(value: T, *, _owner: object = None) -> ObjectRef[T]:
    """Store a value, as it is now, and return a reference to it."""
    if type(value) is ObjectRef:
        raise TypeError("put takes a value, not an ObjectRef; wrap the reference in a list")
    try:
        return (current.core or session.core()).put(value)
    except RayError:
        raise
    except Exception as error:
        raise TypeError(f"Cannot pickle the {type(value).__qualname__} to put: {error}") from error


@overload
def get(object_refs: ObjectRef[T], *, timeout: float | None = None) -> T: ...
@overload
def get(object_refs: Sequence[ObjectRef[T]], *, timeout: float | None = None) -> list[T]: ...
def get(object_refs: Any, *, timeout: float | None = None) -> Any:
    """Wait for a reference, or a list of them, and return the values or raise the first error."""
    if timeout is not None:
        timeout = None if timeout == -1 else _checked_timeout(timeout)
    if type(object_refs) is ObjectRef:
        payload = object_refs._payload
        if type(payload) is not bytes:
            return object_refs._core.get(object_refs, timeout)
        try:
            return pickle.loads(payload)
        except Exception as error:
            raise unreadable(error) from error
    if isinstance(object_refs, ObjectRefGenerator):
        return object_refs
    if not isinstance(object_refs, list):
        kind = type(object_refs).__name__
        raise ValueError(f"get takes an ObjectRef or a list of them, not a {kind}")
    if not _ONLY_REFS.issuperset(map(type, object_refs)):
        raise _not_a_ref("get", object_refs, ObjectRef)
    return session.core().get_all(object_refs, timeout)


def wait(
    ray_waitables: list[W],
    *,
    num_returns: int = 1,
    timeout: float | None = None,
    fetch_local: bool = True,
) -> tuple[list[W], list[W]]:
    """Wait for `num_returns` of the references; return those and the rest, each in input order."""
    if not isinstance(ray_waitables, list):
        raise TypeError(f"wait takes a list of ObjectRefs, not a {type(ray_waitables).__name__}")
    if timeout is not None:
        timeout = _checked_timeout(timeout)
    if not ray_waitables:
        return [], []
    refs: list[Any] = ray_waitables
    if not _ONLY_REFS.issuperset(map(type, refs)):
        if not all(isinstance(item, ObjectRef | ObjectRefGenerator) for item in refs):
            raise _not_a_ref("wait", refs, ObjectRef | ObjectRefGenerator)
        refs = [item if type(item) is ObjectRef else item._head() for item in refs]
    if len(set(ray_waitables)) != len(refs):
        raise ValueError("wait takes a list of unique references, and this one has duplicates")
    if not 0 < num_returns <= len(refs):
        raise ValueError(f"num_returns is {num_returns}; use 1 to {len(refs)}, the list's length")
    if len(places := _first_ready(refs, num_returns)) < num_returns:
        session.core().wait_until_ready(refs, num_returns, timeout)
        places = _first_ready(refs, num_returns)
    rest = ray_waitables.copy()
    if len(places) == 1:
        return [rest.pop(places[0])], rest
    unready = bytearray(b"\1") * len(rest)
    for place in places:
        unready[place] = 0
    return [rest[place] for place in places], list(compress(rest, unready))


def cancel(
    ray_waitable: ObjectRef[Any] | ObjectRefGenerator[Any],
    *,
    force: bool = False,
    recursive: bool = True,
) -> None:
    """Cancel the call behind a reference, if it has not finished.

    A running task gets a KeyboardInterrupt, or with `force` is killed; a running async method is
    cancelled as an asyncio task. With `recursive`, the calls that it made are cancelled too.
    """
    ref = ray_waitable.completed() if isinstance(ray_waitable, ObjectRefGenerator) else ray_waitable
    if not isinstance(ref, ObjectRef):
        raise TypeError(f"cancel takes an ObjectRef, not a {type(ref).__name__}; see kill")
    core = ref._core
    with core.lock:
        call = ref._origin
        if isinstance(call, Call):
            if force and isinstance(call.callee.line, ActorLine):
                raise ValueError("force=True cannot be used on an actor's call; see kill")
            core.caller.cancel(call, bool(force), bool(recursive))
        elif call in (BORROWED, FETCHED) and ref._payload is None:
            core.caller.cancel_borrowed(ref, bool(force), bool(recursive))


def _first_ready(refs: list[ObjectRef[Any]], most: int) -> list[int]:
    return list(islice(compress(count(), map(_payload_of, refs)), most))


def _checked_timeout(timeout: float) -> float | None:
    if not timeout >= 0:
        raise ValueError(f"timeout is {timeout}; use 0 or more, or None to wait without limit")
    return None if timeout == math.inf else timeout


def _not_a_ref(function: str, items: list[Any], allowed: Any) -> TypeError:
    place, item = next((i, item) for i, item in enumerate(items) if not isinstance(item, allowed))
    return TypeError(f"{function} takes ObjectRefs, but item {place} is a {type(item).__name__}")
