"""The caller's end of the line for one shape of task."""

import socket
from collections import Counter
from typing import TYPE_CHECKING, Final

from msgspec.structs import replace

from skate import system
from skate.exceptions import (
    NodeDiedError,
    OutOfMemoryError,
    RayError,
    TaskTimeoutError,
    WorkerCrashedError,
)
from skate.runtime.calls import Call
from skate.runtime.lines import Line, News
from skate.wire.messages import (
    Cause,
    Covered,
    Demand,
    LineBroken,
    OpenTaskLine,
    Returned,
)
from skate.wire.packets import (
    Packed,
    decode_spec,
    failure,
    home_of,
)
from skate.wire.records import Shape

if TYPE_CHECKING:
    from skate.runtime.caller import Caller


# A task follows its arguments to another node if that has this many bytes more of them.
_WORTH_FOLLOWING: Final = 1 << 20

_ERROR_FOR: Final[dict[Cause, type[RayError]]] = {
    Cause.CRASH: WorkerCrashedError,
    Cause.NODE: NodeDiedError,
    Cause.TIMEOUT: TaskTimeoutError,
}


class TaskLine(Line):
    """Any worker with a lease reads the far end, and the kernel gives each task to one of them.

    The node hears from the line only when it has more tasks than it has asked workers for.
    """

    def __init__(self, caller: "Caller", shape: Shape) -> None:
        super().__init__(caller)
        self.shape = shape
        self._far_end: socket.socket
        self._asked = 0
        # Workers were asked for, and no reply has shown since that any has come.
        self.unserved = False

    def push(self, call: Call) -> None:
        Line.push(self, call)
        if len(self.sent) + len(self.backlog) > self._asked:
            self._ask_for_workers()

    def interrupt(self, call: Call, force: bool, recursive: bool) -> bool:
        if call.ticket in self.sent:
            self._withdraw()
        return super().interrupt(call, force, recursive)

    def on_news(self, message: News) -> None:
        if isinstance(message, Covered):
            self._asked = message.workers
            self._ask_for_workers()
        elif isinstance(message, LineBroken):
            super().on_news(message)
            # Later tasks get a try of their own.
            self.error = None
        elif isinstance(message, Returned):
            self._take_back(message.tickets)
        elif call := self.sent.pop(message.ticket, None):
            self._on_attempt_lost(call, message.cause, message.reason)

    def _on_attempt_lost(self, call: Call, cause: Cause, reason: str) -> None:
        if cause is Cause.CROWDED and call.retries_left > 0:
            call.retries_left += 1
        name, retries = call.callee.name, call.callee.max_retries
        text = f"{name} was lost: " if cause is Cause.NODE else f"The worker that ran {name} "
        text += reason
        if cause is Cause.TIMEOUT or not self.caller.retry(call, text):
            if cause is not Cause.TIMEOUT:
                text += f", and no retry is left (max_retries={retries})."
            self.caller.fail(call, failure(_ERROR_FOR.get(cause, OutOfMemoryError)(text)))

    def release(self, call: Call) -> None:
        shape, line = self.shape, self
        if self._core.address and not (shape.selectors or shape.group or shape.spread):
            bytes_on: Counter[int] = Counter()
            for ref in call.dependencies:
                if type(payload := ref._payload) is Packed and payload.block:
                    bytes_on[home_of(payload.block)] += sum(payload.sizes)
            for node, size in bytes_on.most_common(1):
                if size - bytes_on[self._core.node.number] >= _WORTH_FOLLOWING:
                    line = self.caller.task_line(replace(shape, near=node))
        call.line = line
        line.push(call)

    def _take_back(self, tickets: list[int]) -> None:
        calls = [self.sent.pop(ticket) for ticket in tickets if ticket in self.sent]
        for call in calls:
            call.row.spillbacks += 1
            if call.cancelled:
                self.caller.fail(call, Packed(b""))
        # They go before the later tasks that have filled the socket, or they might never run.
        self._withdraw()
        self.backlog.extendleft(reversed(calls))
        if not self.shape.near:
            return
        # The node that has their arguments is busy, so they may as well run anywhere.
        while self.backlog:
            if (call := self.backlog.popleft()).returns:
                call.line = call.callee.line
                call.line.push(call)

    def is_untaken(self) -> bool:
        """Say whether a task lies in the socket, for want of a worker."""
        return bool(self.sent) and system.has_unread(self._far_end.fileno())

    def offer(self) -> None:
        self.flush()
        self._ask_for_workers()

    def close_if_unserved(self) -> bool:
        """Close the line, keeping its tasks, unless a worker or another node has one of them."""
        self._withdraw()
        if not self.sent:
            self.close()
        return not self.id

    def close_sockets(self) -> None:
        super().close_sockets()
        self._far_end.close()
        del self.caller.open_task_lines[self.id]

    def _open(self) -> Packed | None:
        return super()._open() if self.caller.turnstile.lets_through(self) else None

    def _announce(self, far_end: socket.socket) -> None:
        self._far_end = far_end
        self.caller.open_task_lines[self.id] = self
        self._asked = 0
        self._core.link.post(OpenTaskLine(self.id, self.shape), fds=[far_end.fileno()])
        self.caller.close_spare_task_lines()

    def _ask_for_workers(self) -> None:
        tasks = self.outstanding()
        if tasks > self._asked and self.id:
            # Doubling keeps a burst of any size to a few messages.
            self._asked = tasks if tasks <= 2 else 2 * tasks
            self.unserved = True
            self._core.link.post(Demand(self.id, self._asked, self._core.depth, tasks))

    def _on_event(self, mask: int) -> None:
        self.unserved = False
        Line._on_event(self, mask)

    def _withdraw(self) -> None:
        """Take back the tasks that no worker has taken. They go out again on the next poll."""
        buffer, withdrawn = self._core.buffer, []
        while True:
            try:
                size = self._far_end.recv_into(buffer, 0, system.RECEIVE_NOW)
            except BlockingIOError:
                break
            withdrawn.append(self.sent.pop(decode_spec(buffer[:size]).ticket))
        self.backlog.extendleft(reversed(withdrawn))
        self._await_room()
