"""Submits calls, and decides what becomes of them: finished, retried, failed or cancelled."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Final

from skate.exceptions import (
    ObjectStoreFullError,
    PendingCallsLimitExceeded,
    RaySystemError,
    TaskCancelledError,
)
from skate.runtime import current
from skate.runtime.calls import Call, Callee
from skate.runtime.interrupts import guard_signals
from skate.runtime.lines import ActorLine, Line, TaskLine
from skate.runtime.object_ref import ObjectRef, has_failed, new_ref, resolve
from skate.runtime.references import Ref, stale_error
from skate.runtime.streams import ObjectRefGenerator, Stream
from skate.runtime.values import Unseen
from skate.wire.ids import TaskID
from skate.wire.messages import AttemptLost, CancelAtOwner, Covered, Deliver, LineBroken, Shape
from skate.wire.packets import (
    RAISED_RETRIABLE,
    RETURNED,
    STREAMING,
    YIELDED,
    Packed,
    Payload,
    Reply,
    decode_reply,
    failure,
)

if TYPE_CHECKING:
    from skate.runtime.core import Core

# A burst of submissions reads replies this often, since the background thread naps through it.
_POLL_EVERY: Final = 64
_MOST_IDLE_TASK_LINES: Final = 32


class Caller:
    def __init__(self, core: "Core") -> None:
        self.core = core
        # The lines that have a socket now, by id.
        self.open_lines: dict[int, Line] = {}
        self.task_lines: dict[Shape, TaskLine] = {}
        self.actor_lines: dict[tuple[int, str], ActorLine] = {}
        # Calls whose reference arguments are not all ready.
        self._waiting: dict[int, Call] = {}
        self._released: deque[Call] = deque()
        for kind in (AttemptLost, Covered, LineBroken):
            core.link.handlers[kind] = self._on_line_news
        core.link.handlers[CancelAtOwner] = self._on_cancel_request
        core.link.handlers[Deliver] = self._on_delivery

    def task_line(self, shape: Shape) -> TaskLine:
        with self.core.lock:
            if shape not in self.task_lines:
                self.task_lines[shape] = TaskLine(self, shape)
            return self.task_lines[shape]

    def actor_line(self, actor: int, group: str, ordered: bool) -> ActorLine:
        with self.core.lock:
            if (actor, group) not in self.actor_lines:
                self.actor_lines[actor, group] = ActorLine(self, actor, group, ordered)
            return self.actor_lines[actor, group]

    def close_spare_task_lines(self) -> None:
        idle = [line for line in self.task_lines.values() if line.id and not line.outstanding()]
        for line in idle[:-_MOST_IDLE_TASK_LINES]:
            line.close()

    def pack_arguments(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Payload, Sequence[Ref], Sequence[Ref]]:
        """Return the payload, the references inside it, and the references that are arguments.

        The payload is the tuple of arguments or, if that is not all, a list of the arguments, the
        keyword arguments, and the places where the values of references go.
        """
        value: object = args
        dependencies: Sequence[Ref] = ()
        if kwargs or ObjectRef in map(type, args):
            value, dependencies = self._take_out_refs(list(args), kwargs)
        try:
            parts = self.core.values.serialize(value)
        except Exception as error:
            raise self._unpicklable(name, args, kwargs, error) from error
        if type(parts) is bytes:
            return parts, (), dependencies
        return (*self.core.values.pack_parts(parts), dependencies)  # type: ignore[arg-type]

    def submit(self, callee: Callee, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        payload, kept, dependencies = self.pack_arguments(callee.name, args, kwargs)
        core = self.core
        parent = current.call.get()
        if not core.pump.active:
            guard_signals()
        with core.lock:
            if core.closed:
                core.check_open()
            if callee.max_pending > 0 and callee.line.outstanding() >= callee.max_pending:
                raise PendingCallsLimitExceeded(
                    f"{callee.name} was called with max_pending_calls={callee.max_pending} pending"
                )
            id = core.next_id()
            call = Call(
                id,
                id,
                callee,
                payload,
                kept,
                dependencies,
                callee.max_retries,
                parent.ticket if parent else 0,
            )
            result: Any = new_ref(core, id, call)
            call.returns = (result,)
            if callee.num_returns != 1:
                result = self._unusual_returns(call)
            if dependencies:
                self._await_dependencies(call)
            else:
                callee.line.push(call)
            core.pump.active = True
            if not id % _POLL_EVERY:
                core.pump.poll_now()
        return result

    def release(self, call: Call) -> None:
        """Send on a call whose arguments are ready, or fail it with the first that has failed."""
        released = self._released
        released.append(call)
        # A failure releases the calls that depend on it, and the chain may outgrow the stack.
        if len(released) > 1:
            return
        while released:
            call = released[0]
            line = call.callee.line
            self._waiting.pop(call.id, None)
            if failed := next(filter(has_failed, call.dependencies), None):
                assert failed._payload is not None
                self._finish(call, [(failed._payload, failed._kept)])
            elif line.ordered:
                line.flush()
            elif call.returns:
                line.push(call)
            released.popleft()

    def on_reply(self, line: Line, reply: Reply) -> None:
        if reply.outcome == YIELDED:
            if (call := line.sent.get(reply.ticket)) and call.stream:
                call.stream.add(reply.index, reply.values[0])
            return
        call = line.sent.pop(reply.ticket, None)
        if call is None:
            return
        values = reply.values
        if type(values[0]) is bytes and call.callee.num_returns == 1:
            (ref,) = call.returns
            call.returns = call.kept = call.dependencies = ()
            ref._origin = call.id
            resolve(ref, values[0])
        elif reply.outcome != RAISED_RETRIABLE or not self.retry(call):
            adopt = self.core.refs.adopt_children
            results: list[tuple[Payload, Sequence[object]]] = [(v, adopt(v)) for v in values]
            if reply.outcome != RETURNED and not call.cancelled:
                error, kept = results[-1]
                assert isinstance(error, Packed)
                results[-1] = error, (*kept, Unseen(self.core, error.error))
            self._finish(call, results)

    def retry(self, call: Call) -> bool:
        """Charge a call one retry and queue it again, if it may be retried."""
        if not call.retries_left or call.cancelled:
            return False
        call.retries_left -= 1
        call.ticket = self.core.next_id()
        call.callee.line.push(call)
        return True

    def fail(self, call: Call, error: Packed) -> None:
        if call.cancelled:
            error = failure(TaskCancelledError(TaskID.of(call.id, self.core.session)))
        self._finish(call, [(error, ())])

    def cancel(self, call: Call, force: bool, recursive: bool) -> None:
        call.cancelled = True
        if call.returns and not call.callee.line.interrupt(call, force, recursive):
            self.fail(call, Packed(b""))

    def cancel_borrowed(self, ref: Ref, force: bool, recursive: bool) -> None:
        self.core.link.post(CancelAtOwner(ref._id, force, recursive))

    def cancel_children(self, parent: int) -> None:
        for call in [call for call in self.unfinished() if call.parent == parent]:
            self.cancel(call, force=False, recursive=True)

    def unfinished(self) -> Iterator[Call]:
        yield from self._waiting.values()
        for line in self.open_lines.values():
            yield from line.sent.values()
            yield from (call for call in line.backlog if call.returns)

    def close(self, error: Packed) -> None:
        calls = list(self.unfinished())
        for line in list(self.open_lines.values()):
            line.close()
            line.sent.clear()
            line.backlog.clear()
        for call in calls:
            self.fail(call, error)

    def _take_out_refs(self, args: list[Any], kwargs: dict[str, Any]) -> tuple[object, list[Ref]]:
        places: list[int | str] = []
        refs = []
        kwargs = kwargs.copy()
        holders: tuple[tuple[Any, Any], ...] = ((args, enumerate(args)), (kwargs, kwargs.items()))
        for holder, items in holders:
            for place, value in items:
                if type(value) is ObjectRef:
                    if value._core is not self.core:
                        raise stale_error(value)
                    holder[place] = None
                    places.append(place)
                    refs.append(value)
        return [args, kwargs, places], refs

    def _unpicklable(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], error: Exception
    ) -> Exception:
        if isinstance(error, RaySystemError | ObjectStoreFullError):
            return error
        culprit = "the arguments"
        for place, value in (*enumerate(args, 1), *kwargs.items()):
            try:
                self.core.values.serialize(value)
            except Exception:
                culprit = f"argument {place!r} (a {type(value).__qualname__})"
                break
        return TypeError(f"Cannot pickle {culprit} of {name}: {error}")

    def _unusual_returns(self, call: Call) -> Any:
        core, count = self.core, call.callee.num_returns
        if count == STREAMING:
            call.stream = Stream(core, call)
            return ObjectRefGenerator(call.stream, call.returns[0])
        if count > 1:
            more = [new_ref(core, core.next_id(), call) for _ in range(count - 1)]
            call.returns = (*call.returns, *more)
            return list(call.returns)
        return call.returns[0] if count else None

    def _await_dependencies(self, call: Call) -> None:
        unready = [ref for ref in call.dependencies if ref._payload is None]
        call.unresolved = len(unready)
        line = call.callee.line
        if line.ordered:
            # It holds its place in the line, and later calls wait behind it.
            line.backlog.append(call)
        if unready:
            self._waiting[call.id] = call
            self.core.subscribe_all(unready, call)
            if line.ordered:
                line.flush()
        else:
            self.release(call)

    def _finish(self, call: Call, results: Sequence[tuple[Payload, Sequence[object]]]) -> None:
        """Resolve a call's references. The last result stands for all that have none."""
        refs = call.returns
        call.returns = call.kept = call.dependencies = ()
        call.args = b""
        self._waiting.pop(call.id, None)
        for index, ref in enumerate(refs):
            ref._origin = call.id
            resolve(ref, *results[min(index, len(results) - 1)])
        if call.stream:
            call.stream.end(*results[0])
            call.stream = None
        if call.callee.line.ordered and call.callee.line.backlog:
            call.callee.line.flush()

    def _on_cancel_request(self, message: CancelAtOwner) -> None:
        watch = self.core.refs.table.get(message.id)
        if watch and (ref := watch()) and isinstance(call := ref._origin, Call):
            force = message.force and isinstance(call.callee.line, TaskLine)
            self.cancel(call, force, message.recursive)

    def _on_line_news(self, message: AttemptLost | Covered | LineBroken) -> None:
        if line := self.open_lines.get(message.line):
            # Replies that were sent before the news come before it.
            line.read_replies()
            line.on_news(message)

    def _on_delivery(self, message: Deliver) -> None:
        if line := self.open_lines.get(message.line):
            line.read_replies()
            self.on_reply(line, decode_reply(message.packet))
        if message.gifts:
            self.core.refs.accept_gifts(message.gifts)
