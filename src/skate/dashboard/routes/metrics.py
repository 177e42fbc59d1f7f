"""`/metrics`: the cluster's figures and those of `util.metrics`, for Prometheus to scrape."""

import itertools
from collections import Counter
from collections.abc import Iterable

from prometheus_client import Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from skate.dashboard.head import head_of
from skate.state import queries, reports
from skate.state.reader import Reader
from skate.state.status import summarize
from skate.wire.state_messages import Series


class _Snapshot(Collector):
    def __init__(self, reader: Reader) -> None:
        self._families: dict[str, Metric] = {}
        self._add_resources(reader)
        self._add_machines(reader)
        self._add_work(reader)
        for node_id, all_series in reports.metrics(reader).items():
            for series in all_series:
                self._add_series(series, node_id)

    def collect(self) -> Iterable[Metric]:
        return self._families.values()

    def _family(self, name: str, kind: str, description: str) -> Metric:
        """Prometheus refuses a whole scrape in which one name is of two kinds."""
        family = self._families.setdefault(name, Metric(f"ray_{name}", description, kind))
        return family if family.type == kind else self._family(f"{name}_{kind}", kind, description)

    def _gauge(self, name: str, description: str, value: float, **labels: str) -> None:
        family = self._family(name, "gauge", description)
        family.add_sample(family.name, labels, value)

    def _add_resources(self, reader: Reader) -> None:
        status = summarize("", reader.load())
        living = [node for node in status.nodes if node.alive]
        self._gauge("cluster_active_nodes", "Living nodes", len(living))
        self._gauge("cluster_failed_nodes", "Dead nodes", len(status.nodes) - len(living))
        for state, demands in (("WAITING", status.waiting), ("INFEASIBLE", status.infeasible)):
            count = sum(demand.count for demand in demands)
            self._gauge("demand", "Tasks and actors that lack resources", count, State=state)
        for node in living:
            for name, usage in node.resources.items():
                for state, amount in (
                    ("USED", usage.used),
                    ("AVAILABLE", usage.total - usage.used),
                ):
                    labels = {"NodeId": node.id, "Name": name, "State": state}
                    self._gauge("resources", "Logical resources", amount, **labels)

    def _add_machines(self, reader: Reader) -> None:
        busy = self._family("node_cpu_seconds", "counter", "CPU time that the machine was busy")
        for id, machine in reports.machines(reader).items():
            busy.add_sample(f"{busy.name}_total", {"NodeId": id}, machine.cpu_seconds)
            for name, description, value in (
                ("node_cpu_count", "The machine's CPUs", machine.cpus),
                ("node_mem_used", "Bytes of memory in use", machine.memory_used),
                ("node_mem_total", "Bytes of memory", machine.memory_total),
                ("node_workers", "Worker processes", machine.workers),
                ("object_store_capacity", "Bytes that the store can hold", machine.store_total),
            ):
                self._gauge(name, description, value, NodeId=id)
            for place, size in (("MMAP_SHM", machine.store_used), ("SPILLED", machine.spilled)):
                self._gauge(
                    "object_store_memory", "Bytes of objects", size, NodeId=id, Location=place
                )

    def _add_work(self, reader: Reader) -> None:
        tasks: Counter[tuple[str, str, str]] = Counter()
        for count in reports.task_counts(reader):
            tasks.update({(count.job_id, count.name, s): n for s, n in count.states.items()})
        for (job, name, state), n in tasks.items():
            self._gauge("tasks", "Tasks by state", n, JobId=job, Name=name, State=state)
        actors = queries.select(reader, "actors", (), queries.MOST_ROWS).rows
        for (job, name, state), n in Counter(
            (a.job_id, a.class_name, a.state) for a in actors
        ).items():
            self._gauge("actors", "Actors by state", n, JobId=job, Name=name, State=state)
        groups = queries.select(reader, "placement_groups", (), queries.MOST_ROWS).rows
        for state, n in Counter(group.state for group in groups).items():
            self._gauge("placement_groups", "Placement groups by state", n, State=state)

    def _add_series(self, series: Series, node_id: str) -> None:
        name = series.name.removesuffix("_total") if series.kind == "counter" else series.name
        family = self._family(name, series.kind, series.description)
        labels = {"NodeId": node_id, **series.tags}
        if series.kind == "histogram":
            bounds = map(floatToGoString, [*series.boundaries, float("inf")])
            for bound, count in zip(bounds, itertools.accumulate(series.counts), strict=True):
                family.add_sample(f"{family.name}_bucket", labels | {"le": bound}, count)
            family.add_sample(f"{family.name}_count", labels, sum(series.counts))
        suffix = {"counter": "_total", "gauge": "", "histogram": "_sum"}[series.kind]
        family.add_sample(family.name + suffix, labels, series.value)


async def scrape(request: Request) -> Response:
    encode, content_type = choose_encoder(request.headers.get("accept", ""))
    text = await head_of(request).read(lambda reader: encode(_Snapshot(reader)))
    return Response(text, media_type=content_type)


ROUTES = [Route("/metrics", scrape)]
