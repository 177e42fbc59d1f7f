"""Packing the exception that a call raised, with a traceback of the user's own frames."""

import os
import sys
import traceback
from collections.abc import Sequence
from typing import TYPE_CHECKING

from skate.exceptions import (
    RayTaskError,
    TaskCancelledError,
    UnserializableException,
    reduce_exception,
)
from skate.runtime.references import Ref
from skate.wire.packets import Packed

if TYPE_CHECKING:
    from skate.runtime.core import Core

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def is_own_code(filename: str) -> bool:
    return filename.startswith(_PACKAGE)


def format_traceback(error: BaseException) -> str:
    try:
        summary = traceback.TracebackException.from_exception(error)
    except Exception:
        # Some classes answer a look at a missing attribute with another error than AttributeError.
        stand_in = type(type(error).__name__, (Exception,), {"__module__": type(error).__module__})
        summary = traceback.TracebackException(stand_in, stand_in(error), error.__traceback__)
    unvisited = [summary]
    while unvisited:
        part = unvisited.pop()
        part.stack[:] = [frame for frame in part.stack if not is_own_code(frame.filename)]
        unvisited += filter(None, (part.__cause__, part.__context__, *(part.exceptions or ())))
    return "".join(summary.format()).encode(errors="backslashreplace").decode()


def pack_task_error(core: "Core", name: str, error: BaseException) -> tuple[Packed, Sequence[Ref]]:
    # The user's class, which such an error inherits too, may have a property of this name.
    cause = vars(error).get("cause", error) if isinstance(error, RayTaskError) else error
    if isinstance(cause, KeyboardInterrupt) or _is_asyncio_cancellation(cause):
        # The caller would take either for an interruption of its own.
        cause = TaskCancelledError(error_message=f"The task raised {type(cause).__name__}.")
    wrapped = RayTaskError(name, format_traceback(error), cause, ip=core.node.ip)
    try:
        payload, kept = core.values.pack(wrapped)
    except Exception:
        cause = _picklable_part(core, cause)
        wrapped = RayTaskError(name, wrapped.traceback_str, cause, ip=core.node.ip)
        payload, kept = core.values.pack(wrapped)
    packed = Packed(payload) if isinstance(payload, bytes) else payload
    packed.error, packed.kind = str(wrapped), "RayTaskError"
    return packed, kept


def _is_asyncio_cancellation(error: BaseException) -> bool:
    return "asyncio" in sys.modules and isinstance(error, sys.modules["asyncio"].CancelledError)


def _picklable_part(core: "Core", error: BaseException) -> BaseException:
    """Copy an exception, with descriptions in place of the members that cannot be pickled."""

    def portable(value: object) -> object:
        try:
            core.values.serialize(value)
        except Exception:
            return f"<unpicklable {type(value).__qualname__}>"
        return value

    try:
        rebuild, (cls, like, built_from), attributes, _, _, restore = reduce_exception(error)
        copy: BaseException = rebuild(cls, like, tuple(map(portable, built_from)))
        members = {name: portable(value) for name, value in attributes.items()}
        restore(copy, members | {"args": tuple(map(portable, error.args))})
        core.values.serialize(copy)
    except Exception as problem:
        return UnserializableException(f"{type(error).__qualname__} cannot be pickled: {problem}")
    return copy
