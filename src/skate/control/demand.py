"""Heartbeats: what each node uses and wants, the offers that follow, and the snapshot of it all.

A node that cannot run its tasks hears of room elsewhere, and sends them there itself. No other
node hears of its demand, and no task passes through control.
"""

from collections import Counter
from typing import TYPE_CHECKING, Final

from skate.control.books import Books
from skate.wire import control_messages as c
from skate.wire.records import Shape

if TYPE_CHECKING:
    from skate.control.control import Control

# An offer counts against a node's room for this long, by when a heartbeat shows if it was taken.
_OFFER_SECONDS: Final = 0.25


class Demand:
    def __init__(self, control: "Control") -> None:
        self._control = control
        self._members = control.members
        self._wants: dict[int, dict[Shape, c.Want]] = {}
        self._offered: dict[int, Books] = {}
        self._told_infeasible: set[tuple[int, Shape]] = set()
        control.handlers |= {c.Report: self._on_report, c.GetLoad: self._on_get_load}

    def wants(self) -> list[tuple[int, c.Want]]:
        return [(node, want) for node, wants in self._wants.items() for want in wants.values()]

    def forget(self, node: int) -> None:
        for shape in self._wants.pop(node, ()):
            self._told_infeasible.discard((node, shape))

    def group_changed(self, group: str) -> None:
        for node, wants in self._wants.items():
            for want in wants.values():
                if want.shape.group == group:
                    self._answer(node, want)

    def tick(self) -> None:
        for books in list(self._offered.values()):
            if self._control.now - books.offered_at > _OFFER_SECONDS:
                self._clear_offers(books)
        no_room: set[Shape] = set()
        # Whoever is served goes to the back, so that nodes take turns.
        for node, wants in list(self._wants.items()):
            for want in wants.values():
                if want.stranded or want.shape not in no_room:
                    if self._answer(node, want):
                        self._wants[node] = self._wants.pop(node)
                    elif not want.direct or not self._has_room(node, want.shape):
                        no_room.add(want.shape)

    def _on_report(self, node: int, report: c.Report) -> None:
        books = self._members.books[node]
        if report.active or report.running or books.occupation:
            books.active_at = self._control.now
        if report.full:
            books.use.clear()
            self.forget(node)
        for name, amount in report.use.items():
            books.use[name] = amount
            if not amount:
                del books.use[name]
        if report.use.keys() - {"object_store_memory"}:
            self._clear_offers(books)
        if report.gpu_room not in (None, books.gpu_room):
            books.gpu_room = report.gpu_room or 0
            self._members.room_freed()
        for want in report.wants:
            wants = self._wants.setdefault(node, {})
            wants[want.shape] = want
            if want.count:
                self._answer(node, want)
            else:
                del wants[want.shape]
                self._told_infeasible.discard((node, want.shape))
                if not wants:
                    del self._wants[node]
        if report.running:
            self._control.tasks.note_running(node, report.running)
        self._control.send(node, c.Ack(report.sent))

    def _has_room(self, node: int, shape: Shape) -> bool:
        books = self._members.books[node]
        return any(map(books.room_for, books.ways(shape).values()))

    def _clear_offers(self, books: Books) -> None:
        books.offered.clear()
        self._offered.pop(books.number, None)

    def _answer(self, node: int, want: c.Want) -> bool:
        """Offer a node room for its tasks, or tell it why there is none. Say if any was offered."""
        control, shape = self._control, want.shape
        candidates = self._members.feasible(shape)
        if not candidates:
            problem, error = control.explain_unplaceable("a task", shape, is_actor=False)
            if error or (problem and (node, shape) not in self._told_infeasible):
                self._told_infeasible.add((node, shape))
                control.send(node, c.Verdict(shape, {}, problem, error))
            return False
        offers: dict[int, int] = {}
        # Spreading needs to know of every node, whatever the count.
        left, some_other = want.count, 0
        for books in self._members.in_turn(candidates):
            if books.number == node and want.direct:
                continue
            some_other = some_other or books.number
            for amounts in books.ways(shape).values():
                share = -(-want.count // len(candidates)) if shape.spread else left
                room = books.room_for(amounts, share)
                if count := room or int(shape.spread):
                    offers[books.number] = offers.get(books.number, 0) + count
                    # Naming a full node must not hide what room it has from smaller tasks.
                    if left > 0 and room:
                        books.offered.update({name: n * count for name, n in amounts})
                        books.offered_at, self._offered[books.number] = control.now, books
                    left -= count
            if left <= 0 and not shape.spread:
                break
        has_room = bool(offers)
        if not offers and want.stranded and some_other:
            # Every node is busy. Queueing on one gets the tasks their fair share there.
            offers = {some_other: 0}
        if offers:
            self._members.announce_promptly()
            control.send(node, c.Verdict(shape, offers))
        return has_room

    def _on_get_load(self, reader: int, request: c.GetLoad) -> None:
        control = self._control
        nodes, idle = [], control.draining.idle_seconds()
        members = self._members
        numbers = members.infos if request.with_all_dead else [*members.books, *members.latest_dead]
        for number in sorted(numbers):
            info = members.infos[number]
            if books := members.books.get(number):
                free = {name: n for name in books.total if (n := books.free(name)) > 0}
                nodes.append(
                    c.NodeLoad(info, dict(books.total), free, idle[number], books.gpu_room)
                )
            else:
                nodes.append(c.NodeLoad(info, {}, {}))
        counts = Counter(control.actors.waiting_counts())
        for wants in self._wants.values():
            counts.update({shape: want.count for shape, want in wants.items()})
        feasible = self._members.feasible
        waiting = [item for item in counts.items() if item[0].group or feasible(item[0])]
        infeasible = [item for item in counts.items() if not (item[0].group or feasible(item[0]))]
        load = c.Load(request.request, nodes, waiting, infeasible, control.groups.unplaced())
        control.send(reader, load)
