"""A node's part in being drained, and in sheltering the objects of one that is.

From the check on, tasks that arrive go back to their callers. So when control declares the node
dead, the others know that nothing which they sent it and had no answer to has started.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from skate.wire import state_messages as s
from skate.wire.packets import FUNCTION_BIT, Packed, encode, home_of
from skate.wire.peer_messages import Entrust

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
        node.peer_handlers |= {
            s.Shelter: self._on_shelter,
            s.Sheltered: self._on_sheltered,
            Entrust: self._on_entrust,
        }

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
        values = [node.objects.sharing.payload_of(id) for id in wanted - blocks.keys()]
        if not all(values) or any(
            w.finding != encode(0) and w.number in node.clients for w in workers
        ):
            self.refuse("has a worker whose own calls are unfinished")
        elif any(_is_for_a_pickle(h) and ids for h, ids in node.objects.directory.held.items()):
            # No search could tell whether such a pickle still exists.
            self.refuse("keeps references that a running job has pickled by hand")
        elif not wanted:
            self._leave()
        elif not self._refuge or self._refuge in node.peers.dead:
            self.refuse("has objects, and there is no head node to copy them to")
        else:
            sizes = {id: blocks[id].size for id in sorted(wanted & blocks.keys())}
            small = sum(len(encode(value)) for value in values)
            node.peers.send(self._refuge, s.Shelter(self._attempt, sizes, small))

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
        """Return what would be missed: objects made here, and copies whose home has died."""
        node, directory = self._node, self._node.objects.directory
        held = (ids for holder, ids in directory.held.items() if holder not in node.clients)
        wanted, unvisited = set(node.orphans.ids), [id for ids in held for id in ids]
        while unvisited:
            id = unvisited.pop()
            if id not in wanted and not id & FUNCTION_BIT and home_of(id) == node.info.number:
                wanted.add(id)
                unvisited += directory.entries[id].children
        return wanted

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

        size = request.small_bytes + sum(request.sizes[id] for id in missing)
        if 2 * size > node.objects.store.allocator.free_bytes:
            answer("has more objects than the head has room for")
        elif not missing:
            answer("")
        else:
            for block in sorted(missing):
                node.transfers.bring(block, functools.partial(on_arrival, block))

    def _on_sheltered(self, _: int, answer: s.Sheltered) -> None:
        if answer.attempt != self._attempt:
            return
        if answer.problem:
            self.refuse(answer.problem)
        else:
            objects = self._node.objects
            for id in sorted(self._wanted_elsewhere() - objects.store.blocks.keys()):
                objects.sharing.entrust(self._refuge, id)
            self._leave()

    def _on_entrust(self, sender: int, message: Entrust) -> None:
        self._node.objects.sharing.take_ward(sender, message)
        self._node.orphans.keep([message.id])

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
