"""What the cluster's own pages show. These replies are shaped for them, and may change."""

import asyncio
import contextlib
import heapq
import logging
import time
from collections.abc import AsyncIterator
from typing import Annotated, Any, Final

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from skate.dashboard.head import Head, head_of
from skate.dashboard.history import SAMPLE_SECONDS, History
from skate.dashboard.replies import json_reply, read_query
from skate.state import queries, reports
from skate.state.explain import explain, troubles
from skate.state.reader import Reader
from skate.state.status import summarize
from skate.state.tasks import search

_MOST_SPANS: Final = 100_000
_MOST_OBJECTS_SHOWN: Final = 500

_log = logging.getLogger("skate")


class _Query(msgspec.Struct):
    id: str = ""
    job: str = ""
    node: str = ""
    seconds: float = 600
    limit: Annotated[int, msgspec.Meta(ge=1, le=_MOST_SPANS)] = 1000


@contextlib.asynccontextmanager
async def lifespan(head: Head) -> AsyncIterator[None]:
    head.state.history = History()
    head.state.sampling = asyncio.create_task(_sample_for_ever(head))
    yield


async def _sample_for_ever(head: Head) -> None:
    def read(reader: Reader) -> Any:
        return reader.load(), reports.machines(reader), reports.task_counts(reader)

    while True:
        try:
            readings = await head.read(read)
            head.state.history.record(time.time(), *readings)
        except OSError:
            pass  # Control is away.
        except Exception:
            _log.exception("Could not sample the load")
        await asyncio.sleep(SAMPLE_SECONDS)


async def get_status(request: Request) -> Response:
    head = head_of(request)
    return json_reply(summarize(head.address, await head.read(Reader.load)))


async def get_history(request: Request) -> Response:
    query, history = read_query(request, _Query), head_of(request).state.history
    track = history.nodes.get(query.node) if query.node else history.cluster
    return json_reply(track.since(time.time() - query.seconds) if track else [])


async def get_machines(request: Request) -> Response:
    history: History = head_of(request).state.history
    busy = {id: track.recent[-1].cpu for id, track in history.nodes.items()}
    as_dict = msgspec.structs.asdict
    return json_reply(
        {id: as_dict(m) | {"cpu": busy.get(id)} for id, m in history.machines.items()}
    )


async def get_task_counts(request: Request) -> Response:
    job = read_query(request, _Query).job
    counts = await head_of(request).read(reports.task_counts)
    return json_reply([count for count in counts if job in ("", count.job_id)])


async def get_explanation(request: Request) -> Response:
    return json_reply(await head_of(request).read(explain, read_query(request, _Query).id))


async def get_troubles(request: Request) -> Response:
    return json_reply(await head_of(request).read(troubles))


async def get_stacks(request: Request) -> Response:
    return json_reply(await head_of(request).read(reports.stacks, read_query(request, _Query).node))


async def get_timeline(request: Request) -> Response:
    return await head_of(request).read(_timeline, read_query(request, _Query))


def _timeline(reader: Reader, query: _Query) -> Response:
    def latest(state: str) -> list[Any]:
        wanted = {"state": state} | ({"job_id": query.job} if query.job else {})
        return [task for task in search(reader, wanted, query.limit) if task.start_time_ms]

    running, failed, finished = latest("RUNNING"), latest("FAILED"), latest("FINISHED")
    now = time.time() * 1000
    # Further back than the finished tasks go, busy workers would look idle.
    complete = finished if len(finished) == query.limit else (*running, *failed, *finished)
    since = min((task.start_time_ms for task in complete), default=0)
    drawn = [*running, *finished, *(task for task in failed if (task.end_time_ms or now) >= since)]
    # By name, so that a function keeps its colour as tasks come and go.
    names = {name: index for index, name in enumerate(sorted({task.name for task in drawn}))}
    lanes: dict[tuple[str, int], list[tuple[float, float, int, bool, str]]] = {}
    for task in drawn:
        start, end = task.start_time_ms / 1000, (task.end_time_ms or now) / 1000
        span = (start, end, names[task.name], task.state == "FAILED", task.task_id)
        lanes.setdefault((task.node_id or "", task.worker_pid or 0), []).append(span)
    return json_reply(
        {
            "names": list(names),
            "start": since / 1000,
            "end": max((task.end_time_ms or now for task in drawn), default=0) / 1000,
            "lanes": [
                {"node_id": node, "pid": pid, "spans": sorted(spans)}
                for (node, pid), spans in sorted(lanes.items())
            ],
        }
    )


async def get_objects(request: Request) -> Response:
    return await head_of(request).read(_objects)


def _objects(reader: Reader) -> Response:
    rows, _, silent = queries.select(reader, "objects", (), queries.MOST_ROWS)
    holders: dict[tuple[str, int], dict[str, Any]] = {}
    for row in rows:
        if (holder := holders.get((row.node_id, row.pid))) is None:
            holder = {key: getattr(row, key) for key in ("node_id", "pid", "type", "actor_id")}
            holder = holders[row.node_id, row.pid] = holder | {"count": 0, "size": 0}
        holder["count"] += 1
        holder["size"] += row.object_size or 0
    return json_reply(
        {
            "silent": silent,
            "count": len({row.object_id for row in rows}),
            "holders": sorted(holders.values(), key=lambda holder: -holder["size"]),
            "largest": heapq.nlargest(_MOST_OBJECTS_SHOWN, rows, lambda row: row.object_size or 0),
        }
    )


ROUTES = [
    Route("/api/view/status", get_status),
    Route("/api/view/history", get_history),
    Route("/api/view/machines", get_machines),
    Route("/api/view/task-counts", get_task_counts),
    Route("/api/view/explanation", get_explanation),
    Route("/api/view/troubles", get_troubles),
    Route("/api/view/stacks", get_stacks),
    Route("/api/view/timeline", get_timeline),
    Route("/api/view/objects", get_objects),
]
