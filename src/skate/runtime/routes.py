"""A worker's end of a line, and the items of a generator on their way along one."""

import socket
from typing import TYPE_CHECKING

from skate.runtime.object_ref import new_ref, resolve
from skate.runtime.references import Ref
from skate.wire.packets import (
    YIELDED,
    Reply,
    Spec,
)
from skate.wire.polling import Poller

if TYPE_CHECKING:
    from skate.runtime.executor import Executor


class Route:
    """A worker's end of a line."""

    __slots__ = ("line", "mark", "poller", "sock")

    def __init__(self, sock: socket.socket, line: int, poller: Poller, mark: int = 0) -> None:
        self.poller = poller
        self.sock = sock
        self.line = line
        self.mark = mark

    def __del__(self) -> None:
        # Not sooner: another thread may be about to reply, and must not hit a reused descriptor.
        self.sock.close()


class Outflow:
    """The items of one running generator."""

    def __init__(self, executor: "Executor", route: Route, spec: Spec, limit: int) -> None:
        self.route = route
        # Once an item has gone through the node, all that follows does, to stay in order.
        self.relayed = False
        self._executor = executor
        self._spec = spec
        self._limit = limit
        self._yielded = 0
        self._consumed = 0
        self._room: Ref | None = None

    def send(self, item: object) -> Ref | None:
        """Send an item. If the caller is too far behind, return what to wait for."""
        core = self._executor.core
        payload, kept = core.values.pack(item)
        reply = Reply(
            self._spec.ticket, (self._executor.sign(self._spec, payload),), YIELDED, self._yielded
        )
        self.relayed = self._executor.send(self.route, reply, kept, self.relayed)
        with core.lock:
            self._yielded += 1
            if 0 < self._limit <= self._yielded - self._consumed:
                self._room = new_ref(core, 0, 0)
            return self._room

    def on_consumed(self, count: int) -> None:
        self._consumed = max(self._consumed, count)
        if self._room and self._yielded - self._consumed < self._limit:
            room, self._room = self._room, None
            resolve(room, b"")
