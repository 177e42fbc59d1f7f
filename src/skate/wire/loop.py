"""A single-threaded event loop, for the processes that serve others and must never block."""

import heapq
import itertools
import time
from collections.abc import Callable, Sequence

from skate import system
from skate.wire.connection import Connection
from skate.wire.messages import Message

Callback = Callable[[], object]


class Loop:
    def __init__(self) -> None:
        self._poller = system.Poller()
        self._readers: dict[int, Callback] = {}
        self._timers: list[tuple[float, int, Callback]] = []
        self._order = itertools.count()
        self._to_flush: set[Connection] = set()
        self._congested: dict[int, Connection] = {}

    def watch(self, fd: int, on_readable: Callback) -> None:
        self._readers[fd] = on_readable
        self._update(fd)

    def unwatch(self, fd: int) -> None:
        if self._readers.pop(fd, None):
            self._update(fd)

    def call_later(self, seconds: float, callback: Callback) -> None:
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._order), callback))

    def send(self, connection: Connection, message: Message, fds: Sequence[int] = ()) -> None:
        """Queue a message. All that one turn queues on a connection goes out in one write."""
        connection.send(message, fds)
        self._to_flush.add(connection)

    def close(self, connection: Connection) -> None:
        self._to_flush.discard(connection)
        if self._congested.pop(connection.fd, None) or connection.fd in self._readers:
            self._readers.pop(connection.fd, None)
            self._update(connection.fd)
        connection.close()

    def flush(self) -> None:
        while self._to_flush:
            connection = self._to_flush.pop()
            congested = not connection.flush()
            if congested != (connection.fd in self._congested):
                if congested:
                    self._congested[connection.fd] = connection
                else:
                    del self._congested[connection.fd]
                self._update(connection.fd)

    def turn(self, wait: bool) -> None:
        """Send what is queued, wait for events if asked to, and handle them."""
        self.flush()
        timeout = None if wait else 0.0
        if wait and self._timers:
            timeout = max(self._timers[0][0] - time.monotonic(), 0)
        # Looked up first, since a handler may close a descriptor and another may take its number.
        ready = [(fd, mask, self._readers.get(fd)) for fd, mask in self._poller.poll(timeout, 256)]
        for fd, mask, reader in ready:
            if connection := self._congested.get(fd):
                self._to_flush.add(connection)
            if reader and mask != system.WRITABLE and self._readers.get(fd) is reader:
                reader()
        while self._timers and self._timers[0][0] <= time.monotonic():
            heapq.heappop(self._timers)[2]()

    def _update(self, fd: int) -> None:
        mask = system.READABLE * (fd in self._readers) | system.WRITABLE * (fd in self._congested)
        if not mask:
            self._poller.unregister(fd)
            return
        try:
            self._poller.register(fd, mask)
        except FileExistsError:
            self._poller.modify(fd, mask)
