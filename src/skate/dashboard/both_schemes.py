"""HTTPS and HTTP on one port.

Ray's client and a pod's probes are given `http://HEAD:8265`, and often no other port is open. Those
who can check the certificate should still not have to send the token in the clear.
"""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Callable
from typing import Final

# A TLS record of this type opens a handshake, and no HTTP method begins with it.
_HANDSHAKE: Final = b"\x16"
_SILENT_SECONDS: Final = 30


async def accept_for_ever(
    listener: socket.socket, make_protocol: Callable[[], asyncio.Protocol], tls: ssl.SSLContext
) -> None:
    loop = asyncio.get_running_loop()

    async def begin(sock: socket.socket) -> None:
        with sock, contextlib.suppress(OSError):
            is_tls = await _first_byte(sock) == _HANDSHAKE
            own = socket.socket(fileno=sock.detach())
            await loop.connect_accepted_socket(make_protocol, own, ssl=tls if is_tls else None)

    listener.setblocking(False)
    async with asyncio.TaskGroup() as group:
        while True:
            try:
                group.create_task(begin((await loop.sock_accept(listener))[0]))
            except OSError:
                await asyncio.sleep(0.1)  # Out of descriptors; the connection waits meanwhile.


async def _first_byte(sock: socket.socket) -> bytes:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sock.fileno(), readable.set)
    try:
        await asyncio.wait_for(readable.wait(), _SILENT_SECONDS)
    finally:
        loop.remove_reader(sock.fileno())
    return sock.recv(1, socket.MSG_PEEK)
