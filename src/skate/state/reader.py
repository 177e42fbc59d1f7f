"""A connection to control for those who only look, and are neither a node nor a job."""

import itertools
import os
import socket
import threading
from collections.abc import Callable
from typing import Final, Self, TypeVar

import msgspec

from skate import system
from skate.wire import control_messages as c
from skate.wire import state_messages as s
from skate.wire import tcp
from skate.wire.connection import Connection
from skate.wire.ids import NUMBER_SIZE, BaseID, JobID
from skate.wire.messages import Answer, Request
from skate.wire.records import user_space
from skate.wire.tokens import find_token

A = TypeVar("A", bound=Answer)
T = TypeVar("T")
Text = str | bytes

# A cluster of one has no port. It is named by the pid of its node.
LOCAL: Final = "local:"
_PATIENCE_SECONDS: Final = 30.0


def address_here() -> str:
    """Return the address of this process's runtime, once that has heard of all its calls."""
    from skate.api import session

    core = session.core()
    core.journal.flush()
    core.link.ask(c.Keys, c.KvList, b"", b"", False)
    return core.address or f"{LOCAL}{core.node.pid}"


class Reader:
    """It connects on first use, and again after a failure. Threads may share one."""

    def __init__(self, address: str, timeout: float = _PATIENCE_SECONDS) -> None:
        self.address = address
        self._timeout = timeout
        self._connection: Connection | None = None
        self._session = b""
        self._lock = threading.RLock()
        # Control tells a request that is sent again by its id, so no two readers may share one.
        self._ids = itertools.count(int.from_bytes(os.urandom(7)))

    def ask(
        self, expect: type[A], kind: Callable[..., Request], *fields: object, patient: bool = False
    ) -> A:
        with self._lock:
            # Control says nothing unasked, so this means that it has hung up since.
            if self._connection and system.await_readable(self._connection.fd, 0):
                self.close()
            try:
                connection = self._connection = self._connection or self._connect()
                connection.sock.settimeout(None if patient else self._timeout)
                connection.send(kind(next(self._ids), *fields))
                connection.flush(block=True)
                answer = connection.next_message()
                if not isinstance(answer, expect):
                    raise ConnectionError(f"The head at {self.address} did not answer.")
            except BaseException as error:
                self.close()
                if isinstance(error, TimeoutError):
                    raise ConnectionError(f"The head at {self.address} is silent.") from None
                raise
            return answer

    def close(self) -> None:
        if connection := self._connection:
            self._connection, self._session = None, b""
            connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def load(self) -> c.Load:
        return self.ask(c.Load, c.GetLoad)

    def drain(self, node_id: str) -> str:
        """Stop an idle node without loss, or else say what it is doing."""
        return self.ask(s.Drained, s.Drain, node_id, patient=True).problem

    def survey(self, kind: type[T], question: s.Question, node_id: str = "") -> dict[str, T | None]:
        """Return what each living node finds; None for one that does not respond."""
        findings = self.ask(s.Findings, s.Survey, question, node_id).by_node
        decode = msgspec.msgpack.Decoder(kind | None).decode
        return {node: decode(data) if data else None for node, data in findings.items()}

    # ---- Ids

    @property
    def session(self) -> bytes:
        self._session = session = self._session or self.ask(s.Session, s.GetSession).session
        return session

    @property
    def session_name(self) -> str:
        return self.session.hex()

    def speller(self, kind: type[BaseID]) -> Callable[[int], str]:
        suffix = kind.of(0, self.session).hex()[2 * NUMBER_SIZE :]
        return lambda number: f"{number:016x}{suffix}"

    def number(self, kind: type[BaseID], id: str) -> int:
        return kind.number_in(id, self.session)

    # ---- Keys and values

    def kv_get(self, key: Text, namespace: Text = "") -> bytes | None:
        return self.ask(c.KeyValue, c.KvGet, *_place(namespace, key)).value

    def kv_put(self, key: Text, value: Text, namespace: Text = "", overwrite: bool = True) -> bool:
        """Store a value, and say whether the key had one already."""
        fields = (*_place(namespace, key), _bytes(value), overwrite)
        return bool(self.ask(c.Keys, c.KvPut, *fields).keys)

    def kv_list(self, prefix: Text, namespace: Text = "") -> list[bytes]:
        return self.ask(c.Keys, c.KvList, *_place(namespace, prefix), True).keys

    def kv_del(self, key: Text, namespace: Text = "", prefix: bool = False) -> int:
        return len(self.ask(c.Keys, c.KvDelete, *_place(namespace, key), prefix).keys)

    def _connect(self) -> Connection:
        if not self.address.startswith(LOCAL):
            return tcp.connect(tcp.parse_address(self.address), find_token(), "reader")
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.connect(system.reader_address(int(self.address.removeprefix(LOCAL))))
            system.peer_process(sock)
        except (OSError, ValueError):
            sock.close()
            raise ConnectionError(f"No runtime of yours is running at {self.address}") from None
        return Connection(sock)


def job_hex(job: int) -> str:
    return JobID.from_int(job).hex()


def _place(namespace: Text, key: Text) -> tuple[bytes, bytes]:
    return user_space(_bytes(namespace)), _bytes(key)


def _bytes(text: Text) -> bytes:
    return text.encode() if isinstance(text, str) else text
