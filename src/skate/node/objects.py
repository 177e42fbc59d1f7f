"""The node's part in objects: it answers clients and other nodes from its directory and store."""

import functools
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Final

from skate.node.clients import Client
from skate.objects.sharing import Sharing
from skate.objects.store import Place, Store
from skate.wire import messages as m
from skate.wire.control_messages import Found, Probe, Probed, Search
from skate.wire.packets import FUNCTION_BIT, Packed, Payload, home_of, maker_of
from skate.wire.peer_messages import Audit, Audited, Function, Given, GivenBack, Missing

if TYPE_CHECKING:
    from skate.node.node import Node

# Free pages go back to the system after the store has been left alone for this long.
_TRIM_SECONDS: Final = 10.0


class Objects:
    def __init__(self, node: "Node") -> None:
        number, peers = node.info.number, node.peers
        self.sharing = Sharing(
            number, peers.addresses, peers.dead, peers.send, self.search, self._on_free
        )
        self.directory = self.sharing.directory
        self.store = Store(node.info.store_size, node.info.spill_dir)
        self._node = node
        # The processes that have loaded each function, and the nodes that it was sent to.
        self._function_users: dict[int, set[int]] = {}
        self._function_nodes: dict[int, set[int]] = {}
        # Requests to rebuild that were passed on, and the process that should answer each.
        self._rebuilds: dict[int, int] = {}
        self._last_change = 0.0
        self._trim_planned = False
        node.handlers |= {
            m.Share: lambda client, message: self.directory.share(client.process, message.objects),
            m.Hold: lambda client, message: self.directory.hold(client.process, message.ids),
            m.Keep: lambda client, message: self.directory.hold(
                ("job", client.job.id), [message.id]
            ),
            m.Drop: lambda client, message: self.directory.drop(client.process, message.ids),
            m.Unpin: lambda client, message: self.store.unpin(client.process, message.blocks),
            m.Values: self._on_values,
            m.Fetch: self._on_fetch,
            m.Allocate: self._on_allocate,
            m.Pin: self._on_pin,
            m.Rebuild: self._on_rebuild,
            m.Rebuilding: self._on_rebuilding,
        }
        node.peer_handlers |= {
            Given: self.sharing.on_given,
            GivenBack: self.sharing.on_given_back,
            Audit: self.sharing.on_audit,
            Audited: self.sharing.on_audited,
            Function: self._on_function,
            m.Fetch: self.sharing.on_fetch,
            Missing: self.sharing.on_missing,
            m.Values: self.sharing.on_values,
            m.Forget: lambda sender, message: self.directory.drop(("code", sender), [message.id]),
            m.Rebuild: self._on_rebuild,
            m.Rebuilding: self._on_rebuilding,
        }
        node.control_handlers[Probe] = self._on_probe

    def give(self, number: int, ids: list[int]) -> None:
        """Before ids go to a node, which may be this one, and which then calls `receive`."""
        if number == self._node.info.number:
            self.directory.hold("to self", ids)
        else:
            self.sharing.give(number, ids)

    def receive(self, sender: int, holder: object, ids: list[int]) -> None:
        if sender == self._node.info.number:
            self.directory.hold(holder, ids)
            self.directory.drop("to self", ids)
        else:
            self.sharing.receive(sender, holder, ids)

    def send_function(self, number: int, key: int) -> None:
        """See that another node has a function, for as long as this one does."""
        entry = self.directory.entries.get(key)
        if entry and entry.payload is not None and number != self._node.info.number:
            nodes = self._function_nodes.setdefault(key, set())
            if number not in nodes:
                nodes.add(number)
                self.sharing.give(number, entry.children)
                self._node.peers.send(number, Function(key, entry.payload, list(entry.children)))

    def search(
        self, ids: list[int], done: Callable[[dict[int, int]], None], holders: bool = False
    ) -> None:
        self._node.ask_control(Found, lambda found: done(found.nodes), Search, ids, holders)

    def free_block(self, id: int) -> None:
        self.store.free(id)
        self._last_change = time.monotonic()
        if not self._trim_planned:
            self._trim_planned = True
            self._node.loop.call_later(_TRIM_SECONDS, self._trim)

    def forget_client(self, client: Client, reason: str) -> None:
        self.store.forget_client(client.process)
        self.directory.forget(client.process, client.numbers, reason)
        self._fail_rebuilds(lambda owner: owner in client.numbers)

    def node_died(self, number: int) -> None:
        self.sharing.node_died(number)
        self.directory.forget(("code", number))
        self._fail_rebuilds(lambda owner: not self._node.may_be_alive(owner))

    def _on_values(self, _: Client, message: m.Values) -> None:
        for id, payload in message.objects:
            self.directory.fulfil(id, payload)

    def _on_fetch(self, client: Client, message: m.Fetch) -> None:
        ready: list[tuple[int, Payload]] = []
        later = functools.partial(self._send_value, client.process)
        for id in message.ids:
            entry = self.directory.entries.get(id)
            if entry and id & FUNCTION_BIT:
                self._function_users.setdefault(id, set()).add(client.process)
            if entry and entry.payload is not None:
                ready.append((id, entry.payload))
            else:
                self.sharing.when_ready(id, later)
        if ready:
            client.tell(m.Values(ready))

    def _send_value(self, process: int, id: int, payload: Payload) -> None:
        self._node.tell(process, m.Values([(id, payload)]))

    def _on_function(self, sender: int, message: Function) -> None:
        self.sharing.receive(sender, "arriving", message.gifts)
        self.directory.share(("code", sender), [(message.key, message.payload)])
        self.directory.forget("arriving")

    def _on_allocate(self, client: Client, message: m.Allocate) -> None:
        self.directory.share(client.process, [(message.block, b"")])
        self._last_change = time.monotonic()
        self.store.allocate(
            client.process,
            message.block,
            message.size,
            lambda place, cold: client.tell(m.Placed(message.request, [place], cold)),
        )

    def _on_pin(self, client: Client, message: m.Pin) -> None:
        transfers, number = self._node.transfers, self._node.info.number
        absent = {id for id in message.blocks if home_of(id) != number and not transfers.has(id)}
        errors: dict[int, Packed] = {}

        def answer(places: list[Place]) -> None:
            merged = [
                errors.get(id, place) for id, place in zip(message.blocks, places, strict=True)
            ]
            client.tell(m.Placed(message.request, merged))

        def on_arrival(id: int, error: Packed | None) -> None:
            absent.discard(id)
            if error:
                errors[id] = error
            if not absent and client.process in self._node.clients:
                wanted = [0 if id in errors else id for id in message.blocks]
                self.store.pin(client.process, wanted, answer)

        for id in sorted(absent):
            transfers.bring(id, functools.partial(on_arrival, id))
        if not absent:
            on_arrival(0, None)

    def _on_rebuild(self, _: object, request: m.Rebuild) -> None:
        owner = self._rebuilds[request.request] = maker_of(request.task)
        if self._node.may_be_alive(owner):
            self._node.tell(owner, request)
        else:
            self._fail_rebuilds(owner.__eq__)

    def _on_rebuilding(self, sender: Client | int, answer: m.Rebuilding) -> None:
        node, gifts = self._node, [answer.ref] if answer.ref else []
        self._rebuilds.pop(answer.request, None)
        if isinstance(sender, int):
            self.sharing.receive(sender, "arriving", gifts)
        if client := node.clients.get(maker_of(answer.request)):
            self.directory.hold(client.process, gifts)
        elif home_of(answer.request) != node.info.number:
            self.sharing.give(home_of(answer.request), gifts)
        node.tell(maker_of(answer.request), answer)
        self.directory.forget("arriving")

    def _fail_rebuilds(self, is_gone: Callable[[int], bool]) -> None:
        for request in [request for request, owner in self._rebuilds.items() if is_gone(owner)]:
            self._on_rebuilding(0, m.Rebuilding(request, 0, "the owner of its task has died too"))

    def _on_probe(self, probe: Probe) -> None:
        node, entries, has = self._node, self.directory.entries, self._node.transfers.has
        if probe.holders:
            present = [id for id in probe.ids if id in entries]
        else:
            present = [id for id in probe.ids if has(id) or self.sharing.payload_of(id)]
        answer = functools.partial(node.control.send, Probed(probe.search, probe.ids, present))
        # What this node has just passed on must have arrived before the next search looks for it.
        node.peers.sync(node.peers.in_touch() if probe.holders else (), answer)

    def _on_free(self, id: int, payload: Payload | None) -> None:
        node = self._node
        if id & FUNCTION_BIT:
            for process in self._function_users.pop(id, ()):
                node.tell(process, m.Forget(id))
            for number in self._function_nodes.pop(id, ()):
                node.peers.send(number, m.Forget(id))
        elif home_of(id) == node.info.number:
            if id in self.store.blocks:
                node.transfers.block_freed(id)
                self.free_block(id)
            elif type(payload) is Packed and payload.task:
                node.tell(maker_of(id), m.Forget(id))
            node.actors.object_freed(id)

    def _trim(self) -> None:
        left = self._last_change + _TRIM_SECONDS - time.monotonic()
        if left > 0 or self.store.lingering:
            self._node.loop.call_later(left if left > 0 else _TRIM_SECONDS, self._trim)
        else:
            self._trim_planned = False
        if left <= 0:
            self.store.trim()
