"""The caller's end of a line: a packet socket to an actor, or to the workers for one shape of task.

Calls go out at once while the socket has room, and otherwise wait in the line's backlog. Replies
come back on the same socket. A warm call involves nobody but the caller and one worker.
"""

import itertools
import socket
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from skate import system
from skate.exceptions import (
    RaySystemError,
)
from skate.runtime.calls import Call
from skate.runtime.object_ref import new_ref
from skate.wire.framing import FRAME_LIMIT
from skate.wire.messages import (
    AttemptLost,
    Cancel,
    CloseLine,
    Covered,
    LineBroken,
    OpenActorLine,
    Returned,
)
from skate.wire.packets import (
    PACKET_LIMIT,
    Packed,
    Spec,
    decode_reply,
    encode,
    failure,
)
from skate.wire.records import QUEUED, SUBMITTED

if TYPE_CHECKING:
    from skate.runtime.caller import Caller

_SEND_NOW = system.SEND_NOW
_RECEIVE_NOW = system.RECEIVE_NOW


News = AttemptLost | Covered | LineBroken | Returned


class Line:
    # Calls go out in the order of submission, even when one has to wait for an argument.
    ordered = False
    # The state in the task table of a call that is ready to go.
    first_state = QUEUED

    def __init__(self, caller: "Caller") -> None:
        self.caller = caller
        # Zero while there is no socket. Each socket gets a new id, so stale news matches nothing.
        self.id = 0
        # Calls that were written and are unanswered, by ticket, oldest first.
        self.sent: dict[int, Call] = {}
        # May hold finished (cancelled) calls, which are skipped.
        self.backlog: deque[Call] = deque()
        # Set when no call on this line can ever succeed.
        self.error: Packed | None = None
        self._core = caller.core
        self._sock: socket.socket
        self._writable = False
        self._flushing = False
        # Gives each call's place among those to its actor.
        self.count: Callable[[], int] = itertools.repeat(0).__next__

    def outstanding(self) -> int:
        return len(self.sent) + len(self.backlog)

    def push(self, call: Call) -> None:
        if self.backlog or not self._writable or not self._write(call):
            self.backlog.append(call)
            if self._writable or not self.id:
                self.flush()

    def release(self, call: Call) -> None:
        """Send a call whose arguments have become ready."""
        if self.ordered:
            self.flush()
        else:
            self.push(call)

    def flush(self) -> None:
        """Write as much of the backlog as the socket takes."""
        if self._flushing or self._core.closed:
            return
        self._flushing = True
        try:
            error = self.error or (None if self.id else self._open())
            backlog = self.backlog
            while backlog and (error or self._writable):
                call = backlog.popleft()
                if not call.returns:
                    continue
                if error:
                    self.caller.fail(call, error)
                elif call.unresolved or not self._write(call):
                    backlog.appendleft(call)
                    break
        finally:
            self._flushing = False

    def read_replies(self) -> None:
        buffer, on_reply = self._core.buffer, self.caller.on_reply
        while self.id:
            try:
                size = self._sock.recv_into(buffer, 0, _RECEIVE_NOW)
            except BlockingIOError:
                return
            except ConnectionResetError:
                # The reader died with calls unread. Its replies are still there.
                continue
            if not size:
                # The node will say what happened.
                self._writable = False
                self._core.pump.unwatch(self._sock.fileno())
                return
            on_reply(self, decode_reply(buffer[:size]), self._core.node.number)
            if not self.sent:
                return

    def interrupt(self, call: Call, force: bool, recursive: bool) -> bool:
        """Ask the worker to cancel a call. Return False if no worker can have it."""
        if call.ticket not in self.sent:
            return False
        self._core.link.post(Cancel(self.id, call.ticket, force, recursive))
        return True

    def on_news(self, message: News) -> None:
        assert isinstance(message, LineBroken)
        calls, self.sent = list(self.sent.values()), {}
        self.close()
        self.error = None if message.reopen else message.error
        later, self.backlog = self.backlog, deque()
        self._flushing = True
        for call in calls:
            if self.error or call.cancelled:
                self.caller.fail(call, message.error)
            elif call.ticket > message.started:
                self.backlog.append(call)
            elif not self.caller.retry(call, message.error.error or ""):
                self.caller.fail(call, message.error)
        self._flushing = False
        self.backlog += later
        # Tickets must rise along the line, for the next mark to tell which calls have started.
        for call in self.backlog:
            call.row.ticket = call.ticket = self._core.next_id()
        if self.backlog:
            self.flush()

    def close(self) -> None:
        self._core.pump.unwatch(self._sock.fileno())
        self.close_sockets()
        del self.caller.open_lines[self.id]
        self._core.link.post(CloseLine(self.id))
        self.id = 0
        self._writable = False

    def close_sockets(self) -> None:
        self._sock.close()

    def _announce(self, far_end: socket.socket) -> None:
        raise NotImplementedError

    def _open(self) -> Packed | None:
        try:
            self._sock, far_end = system.packet_pair()
        except OSError as error:
            return failure(RaySystemError(f"Cannot open a socket for calls: {error}"))
        self.id = self._core.next_id()
        self.caller.open_lines[self.id] = self
        self._core.pump.watch(self._sock.fileno(), self._on_event)
        self._writable = True
        self._announce(far_end)
        return None

    def _write(self, call: Call) -> bool:
        callee = call.callee
        spec = Spec(call.ticket, callee.target, call.args, callee.options)
        if call.dependencies:
            spec.values = tuple([ref._payload for ref in call.dependencies])  # type: ignore[misc]
        if call.ticket != call.id:
            spec.task = call.id
        packet = encode(spec)
        if len(packet) > PACKET_LIMIT:
            if len(packet) > FRAME_LIMIT - PACKET_LIMIT:
                text = f"The small arguments of {callee.name} come to over {FRAME_LIMIT} bytes."
                self.caller.fail(call, failure(RaySystemError(text)))
                return True
            packet = self._parcel(call, spec, packet)
        try:
            self._sock.send(packet, _SEND_NOW)
        except BlockingIOError:
            self._await_room()
            return False
        except ConnectionError:
            self._writable = False
            return False
        self.sent[call.ticket] = call
        return True

    def _parcel(self, call: Call, spec: Spec, packet: bytes) -> bytes:
        """Leave an oversized spec with the node, and return a packet that points to it."""
        parcel = new_ref(
            self._core, self._core.next_id(), 0, Packed(packet, refs=tuple(spec.children))
        )
        self._core.refs.share([parcel])
        parcel._payload = b""
        call.kept, callee = (*call.kept, parcel), call.callee
        return encode(Spec(call.ticket, callee.target, b"", callee.options, parcel=parcel._id))

    def _await_room(self) -> None:
        if self._writable:
            self._writable = False
            self._core.pump.poller.modify(self._sock, system.READABLE | system.WRITABLE)

    def _on_event(self, mask: int) -> None:
        if mask & system.WRITABLE:
            self._core.pump.poller.modify(self._sock, system.READABLE)
            self._writable = True
            self.flush()
        if mask != system.WRITABLE:
            self.read_replies()


class ActorLine(Line):
    first_state = SUBMITTED

    def __init__(self, caller: "Caller", actor: int, group: str, ordered: bool) -> None:
        super().__init__(caller)
        self.ordered = ordered
        self._address = (actor, group)
        self.count = itertools.count().__next__

    def on_news(self, message: News) -> None:
        super().on_news(message)
        if self.error:
            self.caller.actor_lines.pop(self._address, None)

    def _announce(self, far_end: socket.socket) -> None:
        with far_end:
            self._core.link.post(OpenActorLine(self.id, *self._address), fds=[far_end.fileno()])
