"""Takes an idle node out of the cluster. Nothing is placed on it while it checks and vacates."""

from typing import TYPE_CHECKING

from skate.control.books import Books
from skate.wire import state_messages as s
from skate.wire.packets import node_of
from skate.wire.records import DRAINED

if TYPE_CHECKING:
    from skate.control.control import Control


class Draining:
    def __init__(self, control: "Control") -> None:
        self._control = control
        self._members = control.members
        # Who asked for each drain that is under way, and by which request.
        self._asked: dict[int, tuple[int, int]] = {}
        control.handlers |= {s.Drain: self._on_drain, s.Vacated: self._on_vacated}

    def idle_seconds(self) -> dict[int, float]:
        now, drivers = self._control.now, self._drivers()
        return {
            number: 0.0 if books.occupation or number in drivers else now - books.active_at
            for number, books in self._members.books.items()
        }

    def give_up(self, node: int, problem: str) -> None:
        if asked := self._asked.pop(node, None):
            self._control.send(asked[0], s.Drained(asked[1], problem))

    def _drivers(self) -> set[int]:
        return {node_of(job.driver) for job in self._control.jobs.running.values()}

    def _obstacle(self, books: Books) -> str:
        if books.info.is_head:
            return "is the head"
        return "has a driver" if books.number in self._drivers() else books.occupation

    def _on_drain(self, reader: int, request: s.Drain) -> None:
        usable = self._members.usable.values()
        books = next((books for books in usable if books.info.id == request.node), None)
        problem = self._obstacle(books) if books else "is out of touch, or is being drained"
        if problem or not books:
            self._control.send(reader, s.Drained(request.request, problem))
            return
        self._asked[books.number] = (reader, request.request)
        self._members.withhold(books.number)
        head = next((other.number for other in usable if other.info.is_head), 0)
        self._control.send(books.number, s.Vacate(head))

    def _on_vacated(self, node: int, message: s.Vacated) -> None:
        if node not in self._asked:
            return
        self.give_up(node, message.problem)
        if message.problem:
            self._members.make_usable(node)
        else:
            self._members.declare_dead(node, DRAINED)
