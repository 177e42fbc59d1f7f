"""Puts a reader's question to the nodes, and gathers their responses."""

import itertools
from typing import TYPE_CHECKING, Final

from skate.wire import state_messages as s

if TYPE_CHECKING:
    from skate.control.control import Control

_PATIENCE_SECONDS: Final = 10.0


class _Survey:
    def __init__(self, reader: int, request: int, nodes: dict[int, str], deadline: float) -> None:
        self.reader = reader
        self.findings = s.Findings(request, dict.fromkeys(nodes.values()))
        self.unheard = nodes
        self.deadline = deadline


class Surveys:
    def __init__(self, control: "Control") -> None:
        self._control = control
        self._open: dict[int, _Survey] = {}
        self._numbers = itertools.count(1)
        control.handlers |= {s.Survey: self._on_survey, s.Response: self._on_response}

    def tick(self) -> None:
        control = self._control
        for number, survey in list(self._open.items()):
            hopeless = control.members.connected.isdisjoint(survey.unheard)
            if hopeless or control.now > survey.deadline:
                self._finish(number)

    def _on_survey(self, reader: int, request: s.Survey) -> None:
        control, number = self._control, next(self._numbers)
        books = control.members.books.values()
        nodes = {b.number: b.info.id for b in books if request.node in ("", b.info.id)}
        deadline = control.now + _PATIENCE_SECONDS
        self._open[number] = _Survey(reader, request.request, nodes, deadline)
        for node in nodes:
            control.send(node, s.Inquiry(number, request.question))

    def _on_response(self, node: int, response: s.Response) -> None:
        if (survey := self._open.get(response.number)) and node in survey.unheard:
            survey.findings.by_node[survey.unheard.pop(node)] = response.finding
            if not survey.unheard:
                self._finish(response.number)

    def _finish(self, number: int) -> None:
        survey = self._open.pop(number)
        self._control.send(survey.reader, survey.findings)
