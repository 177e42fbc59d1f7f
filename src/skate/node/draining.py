"""A node's part in being drained, and in sheltering the blocks of one that is.

From the check on, tasks that arrive go back to their callers. So when control declares the node
dead, the others know that nothing which they sent it and had no answer to has started.
"""

import functools
from typing import TYPE_CHECKING

from skate.wire import state_messages as s
from skate.wire.packets import FUNCTION_BIT, Packed, home_of

if TYPE_CHECKING:
    from skate.node.node import Node


class Draining:
    def __init__(self, node: "Node") -> None:
        self.under_way = False
        self._node = node
        self._refuge = 0
        node.control_handlers[s.Vacate] = self._on_vacate
        node.peer_handlers |= {s.Shelter: self._on_shelter, s.Sheltered: self._on_sheltered}

    def call_off(self) -> None:
        self.under_way, self._refuge = False, 0

    def node_died(self, number: int) -> None:
        if number == self._refuge:
            self._finish("lost the node that its objects were being copied to")

    def _on_vacate(self, order: s.Vacate) -> None:
        node = self._node
        self.under_way = True
        wanted, blocks = self._wanted_elsewhere(), node.objects.store.blocks
        if problem := self._occupation():
            self._finish(problem)
        elif not wanted <= blocks.keys():
            # A reference finds a small value through its home alone, and a block on any node.
            self._finish("made references that are still in use")
        elif not wanted:
            self._finish("")
        elif not order.refuge:
            self._finish("has objects, and there is no head node to copy them to")
        else:
            self._refuge = order.refuge
            size = sum(blocks[id].size for id in wanted)
            node.peers.send(order.refuge, s.Shelter(sorted(wanted), size))

    def _occupation(self) -> str:
        node = self._node
        if node.jobs.drivers:
            return "has a driver"
        if node.hosting.actors or node.actors.tokens:
            return "has an actor, or made one"
        workers = [node.pool.workers[process] for process in node.scheduler.task_leases]
        if (
            any(node.board.is_busy(worker.slot) for worker in workers)
            or any(proxy.pending for proxy in node.proxies.by_line.values())
            or any(
                id > 0 and (line.claim.elsewhere or node.dispatch.has_work(line.claim))
                for id, line in node.tasks.lines.items()
            )
        ):
            return "has tasks"
        return ""

    def _wanted_elsewhere(self) -> set[int]:
        """Return what would be missed: objects made here, and copies whose home has died."""
        node = self._node
        held = (
            id
            for holder, ids in node.objects.directory.held.items()
            if holder not in node.clients
            for id in ids
        )
        own = {id for id in held if home_of(id) == node.info.number and not id & FUNCTION_BIT}
        return own | node.transfers.orphans

    def _on_shelter(self, sender: int, request: s.Shelter) -> None:
        node, missing, errors = self._node, set(request.blocks), []

        def on_arrival(block: int, error: Packed | None) -> None:
            missing.discard(block)
            # One that was freed meanwhile needs no shelter.
            if error and error.kind != "ObjectFreedError":
                errors.append(f"could not copy its objects to the head: {error.error}")
            if not missing:
                node.peers.send(sender, s.Sheltered(errors[0] if errors else ""))

        if request.size > node.objects.store.allocator.free_bytes // 2:
            node.peers.send(sender, s.Sheltered("has more objects than the head has room for"))
            return
        for block in request.blocks:
            if node.transfers.has(block):
                on_arrival(block, None)
            else:
                node.transfers.bring(block, functools.partial(on_arrival, block))

    def _on_sheltered(self, sender: int, answer: s.Sheltered) -> None:
        if sender == self._refuge:
            self._finish(answer.problem)

    def _finish(self, problem: str) -> None:
        node, self._refuge = self._node, 0
        if problem:
            self.call_off()
            node.control.send_if_connected(s.Vacated(problem))
            return

        def announce() -> None:
            if self.under_way:
                node.control.send_if_connected(s.Vacated(""))

        # Its last replies must arrive before the news of its death.
        node.objects.sharing.flush()
        node.peers.sync(node.peers.in_touch(), announce)
