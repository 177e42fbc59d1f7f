"""The node's part in objects: it answers clients from its directory and its store."""

import functools
import time
from typing import TYPE_CHECKING, Final

from skate.node.clients import Client
from skate.objects.directory import Directory
from skate.objects.store import Store
from skate.wire.messages import (
    Allocate,
    Deliver,
    Drop,
    Fetch,
    Forget,
    Hold,
    Keep,
    Pin,
    Placed,
    Share,
    Unpin,
    Values,
)
from skate.wire.packets import FUNCTION_BIT, Payload, maker_of

if TYPE_CHECKING:
    from skate.node.node import Node

# Free pages go back to the system after the store has been left alone for this long.
_TRIM_SECONDS: Final = 10.0


class Objects:
    def __init__(self, node: "Node") -> None:
        self.directory = Directory(self._on_free)
        self.store = Store(node.info.store_size, node.info.spill_dir)
        self._node = node
        self._function_users: dict[int, set[int]] = {}
        self._last_change = 0.0
        self._trim_planned = False
        node.handlers |= {
            Share: lambda client, m: self.directory.share(client.process, m.objects),
            Hold: lambda client, m: self._hold(client, m.ids),
            Keep: lambda client, m: self.directory.hold(("job", client.job.id), [m.id]),
            Drop: lambda client, m: self.directory.drop(client.process, m.ids),
            Unpin: lambda client, m: self.store.unpin(client.process, m.blocks),
            Values: self._on_values,
            Fetch: self._on_fetch,
            Allocate: self._on_allocate,
            Pin: self._on_pin,
            Deliver: self._on_deliver,
        }

    def forget_client(self, client: Client, reason: str) -> None:
        self.store.forget_client(client.process)
        self.directory.forget(client.process, reason)

    def _hold(self, client: Client, ids: list[int]) -> None:
        # An actor's handle on itself does not keep it alive.
        if client.actor and client.actor in ids:
            ids = [id for id in ids if id != client.actor]
        self.directory.hold(client.process, ids)

    def _on_values(self, _: Client, message: Values) -> None:
        for id, payload in message.objects:
            self.directory.fulfil(id, payload)

    def _on_fetch(self, client: Client, message: Fetch) -> None:
        ready: list[tuple[int, Payload]] = []
        later = functools.partial(self._send_value, client.process)
        for id in message.ids:
            entry = self.directory.entries.get(id)
            if entry and id & FUNCTION_BIT:
                self._function_users.setdefault(id, set()).add(client.process)
            if entry and entry.payload is not None:
                ready.append((id, entry.payload))
            else:
                self.directory.when_ready(id, later)
        if ready:
            self._node.loop.send(client.events, Values(ready))

    def _send_value(self, process: int, id: int, payload: Payload) -> None:
        self._node.tell(process, Values([(id, payload)]))

    def _on_allocate(self, client: Client, message: Allocate) -> None:
        self.directory.share(client.process, [(message.block, b"")])
        self._last_change = time.monotonic()
        self.store.allocate(
            client.process,
            message.block,
            message.size,
            lambda place, cold: self._node.answer(Placed(message.request, [place], cold)),
        )

    def _on_pin(self, client: Client, message: Pin) -> None:
        self.store.pin(
            client.process,
            message.blocks,
            lambda places: self._node.answer(Placed(message.request, places)),
        )

    def _on_deliver(self, _: Client, message: Deliver) -> None:
        caller = self._node.clients.get(maker_of(message.line))
        if caller and message.line in caller.lines:
            self._hold(caller, message.gifts)
            self._node.loop.send(caller.events, message)

    def _on_free(self, id: int) -> None:
        if id in self.store.blocks:
            self.store.free(id)
            self._last_change = time.monotonic()
            if not self._trim_planned:
                self._trim_planned = True
                self._node.loop.call_later(_TRIM_SECONDS, self._trim)
        for process in self._function_users.pop(id, ()):
            self._node.tell(process, Forget(id))
        self._node.actors.object_freed(id)

    def _trim(self) -> None:
        left = self._last_change + _TRIM_SECONDS - time.monotonic()
        if left > 0 or self.store.lingering:
            self._node.loop.call_later(left if left > 0 else _TRIM_SECONDS, self._trim)
        else:
            self._trim_planned = False
        if left <= 0:
            self.store.trim()
