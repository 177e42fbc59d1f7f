"""Serve's metrics, under Ray's names."""

import asyncio
from collections.abc import Callable
from importlib import import_module
from typing import Any, Final

from skate.engine import NAME
from skate.serve.context import ReplicaContext

_FLUSH_SECONDS: Final = 0.5
_LATENCY_MS: Final = [0.1, 0.25, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500, 1e3, 2e3, 5e3, 1e4, 6e4]


def _metric(kind: str, name: str, description: str, tags: dict[str, str], *more: Any) -> Any:
    metric = getattr(import_module(f"{NAME}.util.metrics"), kind)(
        name, description, *more, tag_keys=tuple(tags)
    )
    metric.set_default_tags(tags)
    return metric


class RequestMeter:
    """Times each request, and adds to a counter of them twice a second."""

    def __init__(self, counter: str, histogram: str, tags: dict[str, str]) -> None:
        self._counter = _metric("Counter", counter, "Requests answered", tags)
        self._latency = _metric("Histogram", histogram, "Time to answer", tags, _LATENCY_MS)
        self._uncounted = 0

    def count(self, seconds: float) -> None:
        self._latency.observe(seconds * 1e3)
        if not self._uncounted:
            asyncio.get_running_loop().call_later(_FLUSH_SECONDS, self._flush)
        self._uncounted += 1

    def _flush(self) -> None:
        self._counter.inc(self._uncounted)
        self._uncounted = 0


class ReplicaMeters(RequestMeter):
    def __init__(self, replica: ReplicaContext, running: Callable[[], int]) -> None:
        tags = replica.labels()
        names = ("serve_deployment_request_counter", "serve_deployment_processing_latency_ms")
        super().__init__(*names, tags)
        self.errors = _metric("Counter", "serve_deployment_error_counter", "Failed requests", tags)
        self._ongoing = _metric("Gauge", "serve_replica_processing_queries", "Running now", tags)
        self._running = running
        self._sample(-1)

    def _sample(self, last: int) -> None:
        if (running := self._running()) != last:
            self._ongoing.set(running)
        asyncio.get_running_loop().call_later(_FLUSH_SECONDS, self._sample, running)


class ProxyMeters(dict[tuple[str, str, int], RequestMeter]):
    """A meter for each route, application and status."""

    def __missing__(self, key: tuple[str, str, int]) -> RequestMeter:
        tags = dict(zip(("route", "application", "status_code"), map(str, key), strict=True))
        self[key] = RequestMeter("serve_num_http_requests", "serve_http_request_latency_ms", tags)
        return self[key]
