"""Which nodes there are, and the monitor that declares a silent one dead."""

import logging
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Final

from skate.control.books import Books
from skate.wire import control_messages as c
from skate.wire.packets import MOST_NODES
from skate.wire.records import DRAINED, NodeInfo, Shape
from skate.wire.shapes import selects

if TYPE_CHECKING:
    from skate.control.control import Control

_MOST_CACHED_SHAPES: Final = 1024
_LATEST_DEAD: Final = 1000
# In a larger cluster, news of nodes that join waits for the tick, or each would cost a broadcast.
_SMALL_CLUSTER: Final = 64

_log = logging.getLogger("skate")


class Membership:
    def __init__(self, control: "Control", node_timeout: float) -> None:
        # Every node that ever joined. Those not yet dead have books.
        self.infos = {info.number: info for info in control.restore("node", NodeInfo)}
        self.books = {n: Books(info, 0) for n, info in self.infos.items() if not info.death}
        self.latest_dead = deque(sorted(self.infos.keys() - self.books.keys()), _LATEST_DEAD)
        self.connected: set[int] = set()
        # Connected, and known to have what control thinks it has. Only these are given work.
        self.usable: dict[int, Books] = {}
        # Something that had no room may have some now.
        self.room_changed = False
        self._control = control
        self._timeout = node_timeout
        self._unannounced: dict[int, tuple[str, int]] = {}
        self._feasible: dict[Shape, list[Books]] = {}
        # Of those, the ones not seen to be full since anything was last given back.
        self._unfilled: dict[Shape, list[Books]] = {}
        self._turn = 0
        self._checked_at = 0.0
        control.handlers |= {
            c.Unreachable: self._on_unreachable,
            c.NodeLeaving: lambda node, _: self.declare_dead(node, "was stopped"),
        }

    def join(self, request: c.Join) -> c.Joined | c.Expelled:
        """Admit a node, or take one back after a lost connection. Send the answer first."""
        control, info = self._control, request.node
        if info.number and request.session != control.session:
            return c.Expelled("another cluster has taken its head's address")
        if info.number and info.number not in self.books:
            return c.Expelled(f"it was declared dead, since it {self.infos[info.number].death}")
        if not info.number:
            if len(self.infos) >= MOST_NODES:
                return c.Expelled(f"a cluster can have {MOST_NODES} nodes in its life")
            info.number = len(self.infos) + 1
            self.infos[info.number] = info
            self.books[info.number] = Books(info, control.now)
            self._add_to_candidates(self.books[info.number])
            self._unannounced[info.number] = (info.ip, info.port)
            control.save(f"node/{info.number}", info)
            _log.info("The node %s at %s has joined", info.id, info.ip)
        self.connected.add(info.number)
        self.hear(info.number)
        addresses = {n: (books.info.ip, books.info.port) for n, books in self.books.items()}
        control.send(info.number, c.Members(addresses))
        dead = [number for number, other in self.infos.items() if other.death]
        drained = [number for number in dead if self.infos[number].was_drained]
        return c.Joined(info.number, control.session, dead, drained=drained)

    def hear(self, node: int) -> bool:
        """Note a sign of life, and say whether it counts: a dead node's word changes nothing."""
        if books := self.books.get(node):
            books.heard_at = self._control.now
        return books is not None

    def is_connected(self, node: int) -> bool:
        return node in self.connected

    def make_usable(self, node: int) -> None:
        self.usable[node] = self.books[node]
        self.room_changed = True

    def disconnect(self, node: int) -> None:
        self.connected.discard(node)
        self.withhold(node)

    def withhold(self, node: int) -> None:
        if self.usable.pop(node, None):
            self.capacity_changed()

    def capacity_changed(self) -> None:
        self._feasible.clear()
        self.room_freed()

    def room_freed(self) -> None:
        self._unfilled.clear()
        self.room_changed = True

    def declare_dead(self, node: int, reason: str) -> None:
        if node not in self.books:
            return
        control, info = self._control, self.infos[node]
        if reason != DRAINED:
            # While it lives, or their results would pass for lost with no search for copies.
            control.tasks.decode_all()
        info.death = reason
        level = logging.INFO if info.was_drained else logging.WARNING
        _log.log(level, "The node %s at %s is dead: it %s", info.id, info.ip, reason)
        control.save(f"node/{node}", info)
        control.send(node, c.Expelled(f"it was declared dead, since it {reason}"))
        self.disconnect(node)
        self.capacity_changed()
        self._unannounced.pop(node, None)
        # Homes audit every node that the dead one may have given their objects to.
        self.announce()
        control.broadcast(c.NodeDied(node, f"the node {info.id} {reason}", info.was_drained))
        control.node_died(node, info.id, reason)
        del self.books[node]
        self.latest_dead.append(node)

    def announce(self) -> None:
        """Tell every node of those that have joined lately, all in one message."""
        if self._unannounced:
            self._control.broadcast(c.Members(self._unannounced))
            self._unannounced = {}

    def announce_promptly(self) -> None:
        """Call this before nodes are told to send work to each other."""
        if len(self.connected) <= _SMALL_CLUSTER:
            self.announce()

    def tick(self) -> None:
        now = self._control.now
        self.announce()
        if now - self._checked_at >= self._timeout / 20:
            self._checked_at = now
            for books in [b for b in self.books.values() if now - b.heard_at > self._timeout]:
                self.declare_dead(books.number, f"was silent for {self._timeout:g} s")

    def feasible(self, shape: Shape) -> list[Books]:
        """Return the living nodes that could hold a shape, if nothing else ran on them."""
        if shape not in self._feasible:
            if len(self._feasible) >= _MOST_CACHED_SHAPES:
                self._feasible.clear()
                self._unfilled.clear()
            large_enough = [b for b in self.books.values() if not b.info.death and b.ways(shape)]
            chosen = large_enough if not shape.selectors else []
            for selector in shape.selectors:
                chosen = chosen or [b for b in large_enough if selects(selector, b.info)]
            self._feasible[shape] = chosen
        return self._feasible[shape]

    def unfilled(self, shape: Shape) -> list[Books]:
        """Return the feasible nodes that may have room. The caller may remove any that is full."""
        if shape not in self._unfilled:
            self._unfilled[shape] = list(self.feasible(shape))
        return self._unfilled[shape]

    def in_turn(self, nodes: list[Books]) -> Iterator[Books]:
        """Go through the usable ones of some nodes, starting further on each time."""
        self._turn += 1
        start = self._turn
        for step in range(len(nodes)):
            books = nodes[(start + step) % len(nodes)]
            if books.number in self.usable:
                yield books

    def node_ids(self, numbers: set[int]) -> dict[int, str]:
        return {number: self.infos[number].id for number in numbers if number in self.infos}

    def _add_to_candidates(self, books: Books) -> None:
        for cache in (self._feasible, self._unfilled):
            for shape, nodes in list(cache.items()):
                if len(shape.selectors) > 1:
                    # The new node may satisfy a selector that is preferred.
                    del cache[shape]
                elif books.ways(shape) and all(selects(s, books.info) for s in shape.selectors):
                    nodes.append(books)

    def _on_unreachable(self, node: int, message: c.Unreachable) -> None:
        # Two nodes that cannot talk would leave calls between them hanging, so one has to go.
        if message.node in self.connected:
            victim, other = message.node, node
            if self.infos[victim].is_head:
                victim, other = other, victim
            self.declare_dead(victim, f"lost touch with the node {self.infos[other].id}")
