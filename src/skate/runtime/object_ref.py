"""`ObjectRef`, which is both the user's handle on a value and this process's record of it.

A process has at most one `ObjectRef` for an id. So Python's own reference count frees a value that
never left the process, at no cost, and identity serves as equality.
"""

import os
import weakref
from collections.abc import Callable, Generator, Sequence
from typing import TYPE_CHECKING, Any, Final, Generic, Self, TypeVar

from skate.exceptions import ObjectLostError
from skate.runtime import current
from skate.wire.ids import NUMBER_SIZE, JobID, TaskID, UniqueID
from skate.wire.packets import Packed, Payload, failure

if TYPE_CHECKING:
    import asyncio
    import concurrent.futures

    from skate.runtime.calls import Call
    from skate.runtime.core import Core

T_co = TypeVar("T_co", covariant=True)

# Origins of a reference that came from another process, before and after the node is asked for it.
BORROWED: Final = -1
FETCHED: Final = -2

# The references whose bytes a user has seen, and may turn into a reference again.
_spelled: "weakref.WeakValueDictionary[bytes, ObjectRef[Any]]" = weakref.WeakValueDictionary()


class ObjectRef(Generic[T_co]):
    """A value that is, or will be, held by the runtime. Read it with `get` or `await`."""

    __slots__ = ("__weakref__", "_core", "_id", "_kept", "_origin", "_payload", "_waiters")

    _core: "Core"
    _id: int
    # None until the value is ready.
    _payload: Payload | None
    # Whatever must live as long as the payload: its block, and the references inside it.
    _kept: Sequence[object]
    # Called with this reference, under the runtime's lock, when it becomes ready.
    _waiters: "list[Callable[[ObjectRef[Any]], None]] | None"
    # The unfinished call that will make the value, or the id of the one that made it.
    _origin: "Call | int"

    def __new__(cls, binary: bytes) -> "ObjectRef[Any]":
        """Return the reference whose `binary()` this is."""
        if known := _spelled.get(UniqueID(binary).binary()):
            return known
        core = current.core
        if core and binary[NUMBER_SIZE:] == core.session:
            return core.refs.adopt_one(int.from_bytes(binary[:NUMBER_SIZE]))
        return _spelled.setdefault(binary, _foreign_ref(binary))

    @classmethod
    def nil(cls) -> "ObjectRef[Any]":
        return cls(UniqueID.nil().binary())

    @classmethod
    def from_random(cls) -> "ObjectRef[Any]":
        return cls(os.urandom(cls.size()))

    @staticmethod
    def size() -> int:
        return UniqueID.size()

    def is_nil(self) -> bool:
        return UniqueID(self.binary()).is_nil()

    def binary(self) -> bytes:
        binary = UniqueID.of(self._id, self._core.session).binary()
        _spelled[binary] = self
        return binary

    def hex(self) -> str:
        return self.binary().hex()

    def task_id(self) -> TaskID:
        origin = self._origin if isinstance(self._origin, int) else self._origin.id
        return TaskID.of(origin if origin > 0 else self._id, self._core.session)

    def job_id(self) -> JobID:
        return JobID.from_int(self._core.job.id)

    def future(self) -> "concurrent.futures.Future[T_co]":
        """Return a future for the value. Cancelling it ends the waiting, not the task."""
        from skate.runtime.subscriptions import RefFuture

        return RefFuture(self)

    def as_future(self) -> "asyncio.Future[T_co]":
        import asyncio

        return asyncio.wrap_future(self.future())

    def __await__(self) -> Generator[Any, None, T_co]:
        if self._payload is None:
            yield from self._core.loops.until_ready(self)
        value: T_co
        if type(self._payload) is not bytes and self._core.values.is_remote(self):
            import asyncio

            value = yield from asyncio.to_thread(self._core.values.read, self).__await__()
        else:
            value = self._core.values.read(self)
        return value

    def _on_completed(self, callback: Callable[[Any], object]) -> Self:
        """Call back, on another thread, with the value or the error."""
        self.future().add_done_callback(lambda done: callback(done.exception() or done.result()))
        return self

    # `asyncio.wait` takes only things that look like futures.

    def done(self) -> bool:
        return self._payload is not None

    def cancelled(self) -> bool:
        return False

    def result(self) -> T_co:
        value: T_co = self._core.get(self, None)
        return value

    def exception(self) -> BaseException | None:
        return self._core.values.error_of(self) if has_failed(self) else None

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        self._core.loops.add_callback(self, callback)

    def remove_done_callback(self, callback: Callable[[Self], object]) -> None:
        self._core.loops.remove_callback(self, callback)

    def __repr__(self) -> str:
        return f"ObjectRef({self.hex()})"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # Only pickles made outside the runtime come here, and nobody can count their copies.
        if not self._core.closed:
            self._core.refs.keep_for_job(self)
        return ObjectRef, (self.binary(),)


ObjectID = ObjectRef

_allocate = object.__new__


def new_ref(
    core: "Core", id: int, origin: "Call | int", payload: Payload | None = None
) -> ObjectRef[Any]:
    ref = _allocate(ObjectRef)
    ref._core = core
    ref._id = id
    ref._payload = payload
    ref._kept = ()
    ref._waiters = None
    ref._origin = origin
    return ref


def resolve(ref: ObjectRef[Any], payload: Payload, kept: Sequence[object] = ()) -> None:
    ref._kept = kept
    ref._payload = payload
    if waiters := ref._waiters:
        ref._waiters = None
        for waiter in waiters:
            waiter(ref)


def has_failed(ref: ObjectRef[Any]) -> bool:
    payload = ref._payload
    return type(payload) is Packed and payload.error is not None


def _foreign_ref(binary: bytes) -> ObjectRef[Any]:
    from skate.runtime.core import Core

    core = Core.ended(binary[NUMBER_SIZE:])
    error = ObjectLostError(f"No object of this runtime has the id {binary.hex()}.")
    return new_ref(core, int.from_bytes(binary[:NUMBER_SIZE]), 0, failure(error))
