"""Finding what is left of objects whose home has died, by asking every node."""

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING

from skate.wire import control_messages as c

if TYPE_CHECKING:
    from skate.control.control import Control


class _Search:
    def __init__(
        self, probe: c.Probe, nodes: set[int], done: Callable[[dict[int, int]], None]
    ) -> None:
        self.probe = probe
        self.unheard = nodes
        self.found: dict[int, int] = {}
        self.done = done


class Searches:
    def __init__(self, control: "Control") -> None:
        self._control = control
        self._open: dict[int, _Search] = {}
        self._numbers = itertools.count(1)
        control.handlers |= {c.Search: self._on_search, c.Probed: self._on_probed}

    def start(
        self, ids: list[int], done: Callable[[dict[int, int]], None], holders: bool = False
    ) -> None:
        books = self._control.members.books.values()
        number = next(self._numbers)
        probe = c.Probe(number, ids, holders)
        self._open[number] = _Search(probe, {b.number for b in books if not b.info.death}, done)
        self._control.broadcast(probe)
        self._finish_if_done(number)

    def node_died(self, node: int) -> None:
        for number, search in list(self._open.items()):
            search.unheard.discard(node)
            self._finish_if_done(number)

    def reconcile(self, node: int) -> None:
        for search in self._open.values():
            if node in search.unheard:
                self._control.send(node, search.probe)

    def _on_search(self, node: int, request: c.Search) -> None:
        send, id = self._control.send, request.request
        self.start(request.ids, lambda found: send(node, c.Found(id, found)), request.holders)

    def _on_probed(self, node: int, message: c.Probed) -> None:
        search = self._open.get(message.search)
        # After a restart of control, a number may come back that meant another search.
        if search and message.ids == search.probe.ids:
            search.unheard.discard(node)
            search.found.update(dict.fromkeys(message.present, node))
            self._finish_if_done(message.search)

    def _finish_if_done(self, number: int) -> None:
        search = self._open[number]
        if not search.unheard or len(search.found) == len(search.probe.ids):
            del self._open[number]
            search.done(search.found)
