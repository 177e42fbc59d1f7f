"""A node's part in being drained, and in sheltering the blocks of one that is.

From the check on, tasks that arrive go back to their callers. So when control declares the node
dead, the others know that nothing which they sent it and had no answer to has started.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from skate.wire import state_messages as s
from skate.wire.packets import FUNCTION_BIT, Packed, encode, home_of

if TYPE_CHECKING:
    from skate.node.node import Node


class Draining:
    def __init__(self, node: "Node") -> None:
        self.under_way = False
        self._node = node
        # Changes when a drain is called off, so that what that one waited for changes nothing.
        self._attempt = 0
        self._refuge = 0
        # Control has been told that this node may go, and there is no way back.
        self._vacated = False
        node.control_handlers[s.Vacate] = self._on_vacate
        node.peer_handlers |= {s.Shelter: self._on_shelter, s.Sheltered: self._on_sheltered}

    def call_off(self) -> None:
        self.under_way = self._vacated = False
        self._attempt += 1

    def refuse(self, problem: str) -> None:
        if self.under_way and not self._vacated:
            self.call_off()
            self._node.control.send_if_connected(s.Vacated(problem))

    def node_died(self, number: int) -> None:
        if number == self._refuge:
            self.refuse("lost the node that its objects were being copied to")

    def _next(self, step: Callable[..., None]) -> Callable[..., None]:
        attempt = self._attempt

        def go_on(*arguments: Any) -> None:
            if attempt == self._attempt:
                step(*arguments)

        return go_on

    def _on_vacate(self, order: s.Vacate) -> None:
        self.under_way, self._refuge = True, order.refuge
        if problem := self._occupation():
            self.refuse(problem)
        else:
            # A task that has ended may have left calls behind, of which only its worker knows.
            self._node.inspection.ask(s.Question("calls"), self._next(self._on_calls_counted))

    def _on_calls_counted(self, workers: list[s.Process]) -> None:
        node = self._node
        wanted, blocks = self._wanted_elsewhere(), node.objects.store.blocks
        if any(w.finding != encode(0) and w.number in node.clients for w in workers):
            self.refuse("has a worker whose own calls are unfinished")
        elif not wanted <= blocks.keys():
            # A reference finds a small value through its home alone, and a block on any node.
            self.refuse("made references that are still in use")
        elif not wanted:
            self._leave()
        elif not self._refuge or self._refuge in node.peers.dead:
            self.refuse("has objects, and there is no head node to copy them to")
        else:
            sizes = {id: blocks[id].size for id in sorted(wanted)}
            node.peers.send(self._refuge, s.Shelter(self._attempt, sizes))

    def _occupation(self) -> str:
        node = self._node
        if node.jobs.drivers or node.jobs.arriving:
            return "has a driver"
        if node.hosting.actors or node.actors.tokens:
            return "has an actor, or made one"
        workers = [node.pool.workers[process] for process in node.scheduler.task_leases]
        if any(node.board.is_busy(worker.slot) for worker in workers) or any(
            proxy.pending for proxy in node.proxies.by_line.values()
        ):
            return "has tasks"
        return ""

    def _wanted_elsewhere(self) -> set[int]:
        """Return what would be missed.

        That is objects made here, those kept for a pickle made here, and copies whose home died.
        """
        node = self._node
        return node.transfers.orphans | {
            id
            for holder, ids in node.objects.directory.held.items()
            if holder not in node.clients
            for id in ids
            if not id & FUNCTION_BIT
            and (home_of(id) == node.info.number or _is_for_a_pickle(holder))
        }

    def _on_shelter(self, sender: int, request: s.Shelter) -> None:
        node, errors = self._node, []
        missing = {block for block in request.sizes if not node.transfers.has(block)}

        def answer(problem: str) -> None:
            node.peers.send(sender, s.Sheltered(request.attempt, problem))

        def on_arrival(block: int, error: Packed | None) -> None:
            missing.discard(block)
            # One that was freed meanwhile needs no shelter.
            if error and error.kind != "ObjectFreedError":
                errors.append(f"could not copy its objects to the head: {error.error}")
            if not missing:
                answer(errors[0] if errors else "")

        if not missing:
            answer("")
        elif 2 * sum(request.sizes[id] for id in missing) > node.objects.store.allocator.free_bytes:
            answer("has more objects than the head has room for")
        else:
            for block in sorted(missing):
                node.transfers.bring(block, functools.partial(on_arrival, block))

    def _on_sheltered(self, _: int, answer: s.Sheltered) -> None:
        if answer.attempt != self._attempt:
            return
        if answer.problem:
            self.refuse(answer.problem)
        else:
            self._leave()

    def _leave(self) -> None:
        node = self._node

        def announce() -> None:
            self._vacated = True
            node.control.send_if_connected(s.Vacated(""))

        # Its last replies must arrive before the news of its death.
        node.objects.sharing.flush()
        node.peers.sync(node.peers.in_touch(), self._next(announce))


def _is_for_a_pickle(holder: object) -> bool:
    return isinstance(holder, tuple) and holder[0] == "job"
