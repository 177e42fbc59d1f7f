"""An event loop, for the processes that serve others and must never block."""

import heapq
import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeVar

from skate import system
from skate.wire.connection import Connection
from skate.wire.messages import Message
from skate.wire.polling import Poller

T = TypeVar("T")
Callback = Callable[[], object]


class Loop:
    def __init__(self) -> None:
        self._poller = Poller()
        self._readers: dict[int, Callback] = {}
        self._timers: list[tuple[float, int, Callback]] = []
        self._order = itertools.count()
        self._to_flush: set[Connection] = set()
        self._congested: dict[int, Connection] = {}
        self._from_threads: deque[Callback] = deque()
        self._doorbell = system.Doorbell()
        self.watch(self._doorbell.fd, self._run_threads_calls)

    def watch(self, fd: int, on_readable: Callback) -> None:
        self._readers[fd] = on_readable
        self._update(fd)

    def unwatch(self, fd: int) -> None:
        if self._readers.pop(fd, None):
            self._update(fd)

    def call_later(self, seconds: float, callback: Callback) -> None:
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._order), callback))

    def call_every(self, seconds: float, callback: Callback) -> None:
        def repeat() -> None:
            self.call_later(seconds, repeat)
            callback()

        self.call_later(seconds, repeat)

    def call_from_thread(self, callback: Callback) -> None:
        self._from_threads.append(callback)
        self._doorbell.ring()

    def in_thread(self, work: Callable[[], T], done: Callable[[T | Exception], object]) -> None:
        """Do blocking work beside the loop, then give the loop its result or error."""

        def run() -> None:
            result: T | Exception
            try:
                result = work()
            except Exception as error:
                result = error
            self.call_from_thread(lambda: done(result))

        threading.Thread(target=run, daemon=True).start()

    def receive(
        self, connection: Connection, on_message: Callable[[Message], object], on_end: Callback
    ) -> None:
        """Handle a connection's messages until it ends, and then close it."""

        def read() -> None:
            still_open = connection.closed or connection.read()
            while connection.received and not connection.closed:
                on_message(connection.received.popleft())
            if not still_open and not connection.closed:
                self.close(connection)
                on_end()

        self.watch(connection.fd, read)
        # Some may have been read already, or be waiting inside TLS.
        self.call_later(0, read)

    def send(self, connection: Connection, message: Message, fds: Sequence[int] = ()) -> None:
        """Queue a message. All that one turn queues on a connection goes out in one write."""
        if connection.closed:
            for fd in fds:
                os.close(fd)
        else:
            connection.send(message, fds)
            self._to_flush.add(connection)

    def close(self, connection: Connection) -> None:
        if connection.closed:
            return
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
        ready = [
            (fd, mask, self._readers.get(fd)) for fd, mask in self._poller.wait_eagerly(timeout)
        ]
        for fd, mask, reader in ready:
            if connection := self._congested.get(fd):
                self._to_flush.add(connection)
            if reader and mask != system.WRITABLE and self._readers.get(fd) is reader:
                reader()
        while self._timers and self._timers[0][0] <= time.monotonic():
            heapq.heappop(self._timers)[2]()

    def _run_threads_calls(self) -> None:
        self._doorbell.clear()
        while self._from_threads:
            self._from_threads.popleft()()

    def _update(self, fd: int) -> None:
        mask = system.READABLE * (fd in self._readers) | system.WRITABLE * (fd in self._congested)
        if not mask:
            self._poller.unregister(fd)
            return
        try:
            self._poller.register(fd, mask)
        except FileExistsError:
            self._poller.modify(fd, mask)
