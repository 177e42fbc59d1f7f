"""Where the server's process begins."""

import asyncio
import gc
import logging
import os
import socket

import msgspec
import uvicorn
import uvloop
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from skate import system
from skate.dashboard.app import MAX_BODY_BYTES, make_app
from skate.dashboard.both_schemes import accept_for_ever
from skate.dashboard.guard import HEADERS_TOO_LONG, MAX_HEADER_BYTES
from skate.dashboard.launch import Settings
from skate.wire.tcp import is_loopback
from skate.wire.tls import Identity
from skate.wire.tokens import find_token


class _BoundedProtocol(HttpToolsProtocol):
    """httptools collects headers without limit, and the guard sees them only once they end."""

    _in_headers = True
    _header_bytes = 0

    def data_received(self, data: bytes | memoryview) -> None:
        super().data_received(data)
        if self._in_headers and not self.transport.is_closing():
            self._header_bytes += len(data)
            if self._header_bytes > MAX_HEADER_BYTES:
                self.send_400_response(HEADERS_TOO_LONG)

    def on_message_begin(self) -> None:
        self._in_headers, self._header_bytes = True, 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._in_headers = False
        super().on_headers_complete()


class _Server(uvicorn.Server):
    def handle_exit(self, *_: object, **__: object) -> None:
        """End at once. It stores nothing, and no request can succeed without the head."""
        os._exit(0)


def main(channel: socket.socket) -> None:
    with channel:
        message, descriptors, _, _ = socket.recv_fds(channel, 2**16, 2)
    for fd in descriptors:
        os.set_inheritable(fd, False)
    listener, head_exit = socket.socket(fileno=descriptors[0]), descriptors[1]
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    system.allow_many_descriptors()
    settings = msgspec.json.decode(message, type=Settings)
    config = uvicorn.Config(
        make_app(settings, find_token(), is_loopback(listener.getsockname()[0])),
        http=_BoundedProtocol,
        ws="websockets-sansio",
        ws_max_size=MAX_BODY_BYTES,
        lifespan="on",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
    )
    gc.freeze()
    uvloop.run(_serve(_Server(config), listener, head_exit, settings.pem))


async def _serve(server: _Server, listener: socket.socket, head_exit: int, pem: bytes) -> None:
    asyncio.get_running_loop().add_reader(head_exit, server.handle_exit)
    serving = asyncio.create_task(server.serve([] if pem else [listener]))
    while not (server.started or serving.done()):
        await asyncio.sleep(0.01)
    if pem and server.started:
        shared = server.config, server.server_state, server.lifespan.state
        tls = Identity.from_pem(pem).context
        await accept_for_ever(listener, lambda: _BoundedProtocol(*shared), tls)
    await serving
