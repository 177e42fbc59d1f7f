"""From a cluster's address to that of its HTTP server, which control's key-value store has."""

import contextlib
import os
from typing import Any, Final, TypeVar

from skate.wire import tcp
from skate.wire.control_messages import Keys, KeyValue, KvGet, KvPut
from skate.wire.messages import Answer
from skate.wire.tokens import find_token

A = TypeVar("A", bound=Answer)

_PLACE: Final = (b"dashboard", b"url")


def ask(address: str, answer: type[A], kind: Any, *fields: object) -> A:
    connection = tcp.connect(tcp.parse_address(address), find_token(), "reader")
    try:
        connection.sock.settimeout(30)
        connection.send(kind(int.from_bytes(os.urandom(7)), *fields))
        connection.flush(block=True)
        reply = connection.next_message()
    finally:
        connection.close()
    if not isinstance(reply, answer):
        raise ConnectionError(f"The head at {address} did not answer.")
    return reply


def publish_url(address: str, url: str) -> None:
    with contextlib.suppress(ConnectionError):
        ask(address, Keys, KvPut, *_PLACE, url.encode(), True)


def find_url(address: str) -> str:
    if url := ask(address, KeyValue, KvGet, *_PLACE).value:
        return url.decode()
    raise ConnectionError(
        f"The head at {address} has no HTTP server. It starts one if skate's 'default' extra is "
        "installed, unless it is given --include-dashboard=false"
    )
