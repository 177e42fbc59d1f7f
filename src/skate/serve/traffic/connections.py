"""Uvicorn's HTTP protocol, with a limit that it lacks and fewer system calls."""

import asyncio
from typing import Any, Final

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from skate.extras import import_from_extra

MAX_HEAD_BYTES: Final = 2**20
_MOST_GATHERED_BYTES: Final = 2**16


class _GatheringTransport:
    """Sends in one piece what is written in one turn of the loop, such as headers and a body."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._soon = asyncio.get_running_loop().call_soon
        self._pieces: list[bytes] = []
        self._size = 0
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        if not self._pieces:
            self._soon(self._flush)
        self._pieces.append(data)
        self._size += len(data)
        if self._size > _MOST_GATHERED_BYTES:
            self._flush()  # Now, so that a full socket slows the writer.

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        pieces, self._pieces, self._size = self._pieces, [], 0
        if pieces and not self.is_closing():
            self._transport.writelines(pieces)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


class HttpProtocol(HttpToolsProtocol):
    _head_bytes = 0

    def connection_made(self, transport: Any) -> None:  # type: ignore[override]
        super().connection_made(_GatheringTransport(transport))  # type: ignore[arg-type]

    def data_received(self, data: bytes) -> None:
        """Uvicorn would keep a request's line and headers however long they grew."""
        super().data_received(data)
        if self.cycle is not None and self.cycle.scope is self.scope:
            self._head_bytes = 0
        else:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                self.send_400_response("The request's headers are too large.")

    def on_body(self, body: bytes) -> None:
        """A large piece that is added to `b""`, and not to a bytearray, is spared two copies."""
        cycle: Any = self.cycle
        if cycle and not cycle.body and len(body) > _MOST_GATHERED_BYTES:
            cycle.body = b""
        elif cycle and type(cycle.body) is bytes:
            cycle.body = bytearray(cycle.body)
        super().on_body(body)


def websocket_protocol(**arguments: Any) -> Any:
    """Its library is imported at the first WebSocket, so that a proxy starts sooner."""
    import_from_extra("websockets", "serve")
    from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

    return WebSocketsSansIOProtocol(**arguments)
