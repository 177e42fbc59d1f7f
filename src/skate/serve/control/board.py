"""The long poll, by which routers learn which replicas answer a deployment or a route."""

import asyncio
import contextlib
import itertools
import os
from typing import Any, Final

from skate.serve.traffic.protocol import Key

# A poll is answered after this long in any case, since its caller may have died.
_POLL_SECONDS: Final = 60.0

Stamp = tuple[bytes, int]


class Board:
    def __init__(self) -> None:
        # No stamp of a former controller's is mistaken for one of this one's.
        self._epoch = os.urandom(8)
        self._count = itertools.count(1)
        self._entries: dict[Key, tuple[Stamp, Any]] = {}
        self._changed: dict[Key, asyncio.Event] = {}
        self._published = asyncio.Event()

    def publish(self, values: dict[Key, Any]) -> None:
        """Replace all the entries, and answer the polls for those that differ."""
        for key in self._entries.keys() | values.keys():
            if values.get(key) == self._read(key)[1]:
                continue
            if key in values:
                self._entries[key] = ((self._epoch, next(self._count)), values[key])
            else:
                del self._entries[key]
            if changed := self._changed.pop(key, None):
                changed.set()
        self._published.set()

    async def watch(self, key: Key, seen: Stamp | None) -> tuple[Stamp, Any]:
        await self._published.wait()  # An empty board would say that nothing is deployed.
        if self._read(key)[0] == seen:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await self._changed.setdefault(key, asyncio.Event()).wait()
        return self._read(key)

    def _read(self, key: Key) -> tuple[Stamp, Any]:
        return self._entries.get(key) or ((self._epoch, 0), None)
