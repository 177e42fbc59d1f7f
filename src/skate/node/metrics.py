"""Adds up the metrics of the node's processes, so that a count outlives the worker that made it."""

import operator
import time
from typing import TYPE_CHECKING, Final

from skate.node.clients import Client
from skate.wire.ids import WorkerID
from skate.wire.state_messages import Measured, Series

if TYPE_CHECKING:
    from skate.node.node import Node

_MOST_SERIES: Final = 100_000
# A gauge is shown for this long after the end of its process, so that a scrape may yet see it.
_GAUGE_SECONDS: Final = 60.0


class Metrics:
    def __init__(self, node: "Node") -> None:
        self._node = node
        self._series: dict[tuple[object, ...], Series] = {}
        # The process of each gauge, and when that was last seen alive.
        self._gauges: dict[tuple[object, ...], tuple[int, float]] = {}
        self._swept_at = 0.0
        node.handlers[Measured] = self._on_measured

    def snapshot(self) -> list[Series]:
        self._sweep()
        return list(self._series.values())

    def _sweep(self) -> None:
        now = self._swept_at = time.monotonic()
        for key, (process, seen) in list(self._gauges.items()):
            if process in self._node.clients:
                self._gauges[key] = process, now
            elif now - seen > _GAUGE_SECONDS:
                del self._gauges[key], self._series[key]

    def _on_measured(self, client: Client, message: Measured) -> None:
        now = time.monotonic()
        if now - self._swept_at > _GAUGE_SECONDS:
            self._sweep()
        for new in message.series:
            if new.kind == "gauge":
                new.tags["WorkerId"] = WorkerID.of(client.process, self._node.session).hex()
            key = (new.name, new.kind, *new.boundaries, *sorted(new.tags.items()))
            old = self._series.get(key)
            if old is None and len(self._series) >= _MOST_SERIES:
                text = f"Metrics have {_MOST_SERIES} sets of tags on one node; more are dropped."
                self._node.jobs.notify(client.job, text)
                continue
            if new.kind == "gauge":
                self._gauges[key] = client.process, now
            elif old:
                new.value += old.value
                new.counts = list(map(operator.add, new.counts, old.counts))
            self._series[key] = new
