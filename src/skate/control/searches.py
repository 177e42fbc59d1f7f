"""Finding what is left of objects whose home has died, by asking every node."""

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING

from skate.wire import control_messages as c

if TYPE_CHECKING:
    from skate.control.control import Control


class _Search:
    def __init__(
        self, ids: list[int], nodes: set[int], done: Callable[[dict[int, int]], None]
    ) -> None:
        self.ids = ids
        self.unheard = nodes
        self.found: dict[int, int] = {}
        self.done = done


class Searches:
    def __init__(self, control: "Control") -> None:
        self._control = control
        self._open: dict[int, _Search] = {}
        self._numbers = itertools.count(1)
        control.handlers |= {c.Search: self._on_search, c.Probed: self._on_probed}

    def start(self, ids: list[int], done: Callable[[dict[int, int]], None]) -> None:
        books = self._control.members.books.values()
        number = next(self._numbers)
        self._open[number] = _Search(ids, {b.number for b in books if not b.info.death}, done)
        self._control.broadcast(c.Probe(number, ids))
        self._finish_if_done(number)

    def node_died(self, node: int) -> None:
        for number, search in list(self._open.items()):
            search.unheard.discard(node)
            self._finish_if_done(number)

    def reconcile(self, node: int) -> None:
        for number, search in self._open.items():
            if node in search.unheard:
                self._control.send(node, c.Probe(number, search.ids))

    def _on_search(self, node: int, request: c.Search) -> None:
        send = self._control.send
        self.start(request.ids, lambda found: send(node, c.Found(request.request, found)))

    def _on_probed(self, node: int, message: c.Probed) -> None:
        search = self._open.get(message.search)
        # After a restart of control, a number may come back that meant another search.
        if search and message.ids == search.ids:
            search.unheard.discard(node)
            search.found.update(dict.fromkeys(message.present, node))
            self._finish_if_done(message.search)

    def _finish_if_done(self, number: int) -> None:
        search = self._open[number]
        if not search.unheard or len(search.found) == len(search.ids):
            del self._open[number]
            search.done(search.found)
