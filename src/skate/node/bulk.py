"""Copying a block's bytes between nodes, on connections and threads of their own.

The bytes go from one store's memory or file straight into the other's, a chunk at a time. The
protocol is the block's id one way, and its size, zero if it is missing, and its bytes the other.
"""

import contextlib
import functools
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Final

from skate.objects.store import NODE_ITSELF, Place, Store
from skate.wire import handshake
from skate.wire.loop import Loop
from skate.wire.tcp import Address

_CHUNK: Final = 1 << 20
_NUMBER: Final = 8
_STALL_SECONDS: Final = 30.0
_REUSE_SECONDS: Final = 10.0


class Missing(Exception):
    """The other node does not have the block."""


def _fill(sock: socket.socket, view: memoryview) -> None:
    while view:
        if not (size := sock.recv_into(view)):
            raise ConnectionError("the other node hung up")
        view = view[size:]


def _read_number(sock: socket.socket) -> int:
    _fill(sock, memoryview(number := bytearray(_NUMBER)))
    return int.from_bytes(number)


def serve(loop: Loop, store: Store, sock: socket.socket, has: Callable[[int], bool]) -> None:
    def pin(id: int, answer: SimpleQueue[tuple[Place, int] | None]) -> None:
        if has(id):
            size = store.blocks[id].size
            store.pin(NODE_ITSELF, [id], lambda places: answer.put((places[0], size)))
        else:
            answer.put(None)

    def send(place: Place, size: int) -> None:
        if isinstance(place, int):
            sock.sendall(size.to_bytes(_NUMBER))
            for start in range(place, place + size, _CHUNK):
                sock.sendall(store.memory[start : min(start + _CHUNK, place + size)])
        elif isinstance(place, str):
            with open(place, "rb") as file:
                sock.sendall(size.to_bytes(_NUMBER))
                while chunk := file.read(_CHUNK):
                    sock.sendall(chunk)

    def run() -> None:
        answer: SimpleQueue[tuple[Place, int] | None] = SimpleQueue()
        with sock, contextlib.suppress(OSError):
            sock.settimeout(_STALL_SECONDS)
            while True:
                id = _read_number(sock)
                loop.call_from_thread(functools.partial(pin, id, answer))
                if (pinned := answer.get()) is None:
                    sock.sendall(bytes(_NUMBER))
                    continue
                try:
                    send(*pinned)
                finally:
                    loop.call_from_thread(functools.partial(store.unpin, NODE_ITSELF, [id]))

    threading.Thread(target=run, daemon=True).start()


class Puller:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._idle: defaultdict[Address, list[tuple[socket.socket, float]]] = defaultdict(list)
        self._busy: dict[socket.socket, Address] = {}

    def pull(self, address: Address, token: bytes, id: int, place: int | str, size: int) -> None:
        """Blocks."""
        with self._connection(address, token) as sock:
            sock.sendall(id.to_bytes(_NUMBER))
            if _read_number(sock) != size:
                raise Missing
            if isinstance(place, int):
                _fill(sock, self._store.memory[place : place + size])
                return
            buffer = memoryview(bytearray(_CHUNK))
            with open(place, "wb") as file:
                for start in range(0, size, _CHUNK):
                    _fill(sock, chunk := buffer[: size - start])
                    file.write(chunk)

    def hang_up(self, address: Address) -> None:
        for sock, _ in self._idle.pop(address, ()):
            sock.close()
        for sock, there in list(self._busy.items()):
            if there == address:
                with contextlib.suppress(OSError):
                    socket.socket.shutdown(sock, socket.SHUT_RDWR)

    @contextlib.contextmanager
    def _connection(self, address: Address, token: bytes) -> Iterator[socket.socket]:
        sock = self._reuse(address) or handshake.dial(address, token, "bulk")
        self._busy[sock] = address
        try:
            sock.settimeout(_STALL_SECONDS)
            yield sock
        except BaseException:
            sock.close()
            raise
        else:
            self._idle[address].append((sock, time.monotonic()))
        finally:
            self._busy.pop(sock, None)

    def _reuse(self, address: Address) -> socket.socket | None:
        with contextlib.suppress(IndexError):
            while True:
                sock, since = self._idle[address].pop()
                if time.monotonic() - since < _REUSE_SECONDS:
                    return sock
                sock.close()
        return None
