"""A connection to control for those who only look, and are neither a node nor a job."""

import re
from collections.abc import Callable
from typing import Final, TypeVar

import msgspec

from skate.exceptions import GetTimeoutError
from skate.wire import control_messages as c
from skate.wire import state_messages as s
from skate.wire.asking import LOCAL, Asker, Channel
from skate.wire.ids import NUMBER_SIZE, BaseID, JobID
from skate.wire.records import user_space

T = TypeVar("T")
Text = str | bytes

URL_SCHEMES: Final = ("http://", "https://")


def address_here(timeout: float = 30) -> str:
    """Return the address of this process's runtime, once that has heard of all its calls."""
    from skate.api import session

    core = session.core()
    address = core.address or f"{LOCAL}{core.node.pid}"
    core.journal.flush()
    try:
        core.link.ask(s.Session, s.GetSession, timeout=timeout)
    except GetTimeoutError:
        raise ConnectionError(f"The head at {address} did not answer.") from None
    return address


class Reader(Asker):
    """Its address is control's, or the URL of the head's server."""

    def __init__(self, address: str, timeout: float = 30) -> None:
        # A URL may hold a proxy's password, which is not to be shown.
        super().__init__(re.sub("//[^/]*@", "//", address), timeout)
        self._url = address if address.startswith(URL_SCHEMES) else ""
        self._session = b""

    def close(self) -> None:
        self._session = b""
        super().close()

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

    def _connect(self) -> Channel:
        if not self._url:
            return super()._connect()
        from skate.state.tunnel import Tunnel

        return Tunnel(self._url, self.address, self._timeout)


def job_hex(job: int) -> str:
    return JobID.from_int(job).hex()


def _place(namespace: Text, key: Text) -> tuple[bytes, bytes]:
    return user_space(_bytes(namespace)), _bytes(key)


def _bytes(text: Text) -> bytes:
    return text.encode() if isinstance(text, str) else text
