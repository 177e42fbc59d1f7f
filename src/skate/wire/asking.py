"""Asks control, one question at a time, for those who are neither a node nor a job."""

import itertools
import os
import socket
import threading
from collections.abc import Callable
from typing import Final, Protocol, Self, TypeVar

from skate import system
from skate.wire import tcp
from skate.wire.control_messages import GetLoad, Load
from skate.wire.messages import Answer, Message, Request
from skate.wire.tokens import find_token

A = TypeVar("A", bound=Answer)

# A cluster of one has no port. It is named by the pid of its node.
LOCAL: Final = "local:"


class Channel(Protocol):
    def exchange(self, request: Request, timeout: float | None) -> Message | None:
        """Return the answer, or None if the other end hangs up or takes too long."""

    def has_ended(self) -> bool: ...

    def close(self) -> None: ...


class _Direct(tcp.TcpConnection):
    def exchange(self, request: Request, timeout: float | None) -> Message | None:
        self.sock.settimeout(timeout)
        self.send(request)
        self.flush(block=True)
        return self.next_message()

    def has_ended(self) -> bool:
        # Control says nothing unasked.
        return system.await_readable(self.fd, 0)


def connect(address: str) -> _Direct:
    if not address.startswith(LOCAL):
        sock = tcp.connect(tcp.parse_address(address), find_token(), "reader").sock
        return _Direct(sock, blocking=True)
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.connect(system.reader_address(int(address.removeprefix(LOCAL))))
        system.peer_process(sock)
    except (OSError, ValueError):
        sock.close()
        raise ConnectionError(f"No runtime of yours is running at {address}") from None
    return _Direct(sock, blocking=True)


class Asker:
    """It connects on first use, and again after a failure. Threads may share one."""

    def __init__(self, address: str, timeout: float = 30) -> None:
        if not timeout > 0:
            raise ValueError(f"timeout is {timeout}; give more than 0 seconds")
        self.address = address
        self._timeout = timeout
        self._channel: Channel | None = None
        self._lock = threading.RLock()
        # Control tells a request that is sent again by its id, so no two askers may share one.
        self._ids = itertools.count(int.from_bytes(os.urandom(7)))

    def ask(
        self, expect: type[A], kind: Callable[..., Request], *fields: object, patient: bool = False
    ) -> A:
        with self._lock:
            if self._channel and self._channel.has_ended():
                self.close()
            try:
                channel = self._channel = self._channel or self._connect()
                request = kind(next(self._ids), *fields)
                answer = channel.exchange(request, None if patient else self._timeout)
                if not isinstance(answer, expect):
                    raise ConnectionError(f"The head at {self.address} did not answer.")
            except BaseException as error:
                self.close()
                if isinstance(error, OverflowError):
                    raise ValueError("A number in the request is too large") from None
                raise
            return answer

    def load(self, with_all_dead: bool = False) -> Load:
        return self.ask(Load, GetLoad, with_all_dead)

    def close(self) -> None:
        if channel := self._channel:
            self._channel = None
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _connect(self) -> Channel:
        return connect(self.address)
