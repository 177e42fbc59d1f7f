"""The task table as a trace in Chrome's format, which Perfetto opens."""

import heapq
import os
import time
from collections import defaultdict
from typing import Any

import msgspec

from skate.state import listings, tasks
from skate.state.reader import Reader, address_here


def timeline(filename: str | os.PathLike[str] | None = None) -> list[dict[str, Any]] | None:
    """Return the trace of this runtime's tasks, or write it to a file."""
    with Reader(address_here()) as reader:
        events = trace(reader)
    if filename is None:
        return events
    save(events, filename)
    return None


def save(events: list[dict[str, Any]], path: str | os.PathLike[str]) -> None:
    with open(path, "wb") as file:
        file.write(msgspec.json.encode(events))


def trace(reader: Reader, job_id: str | None = None, limit: int = 100_000) -> list[dict[str, Any]]:
    """Each node is a process, and each worker a thread, or several if its calls overlap."""
    rows = tasks.search(reader, {"job_id": job_id} if job_id else {}, limit)
    spans = sorted(
        (row for row in rows if row.start_time_ms and row.node_id),
        key=lambda row: row.start_time_ms or 0,
    )
    infos = {info.id: info for info in listings.node_infos(reader).values()}
    events = [
        _name("process_name", info.number, 0, f"{info.ip} ({info.id[:8]})")
        for info in infos.values()
    ]
    # For each worker, a heap of its lanes by when each is free. A viewer drops what overlaps.
    lanes: defaultdict[tuple[int, int | None], list[tuple[int, int]]] = defaultdict(list)
    now, lane_count = time.time() * 1000, 0
    for row in spans:
        assert row.node_id and row.start_time_ms
        node = infos[row.node_id].number
        start = round(row.start_time_ms * 1000)
        end = max(round((row.end_time_ms or now) * 1000), start + 1)
        free = lanes[node, row.worker_pid]
        if free and free[0][0] <= start:
            lane = heapq.heappop(free)[1]
        else:
            lane = lane_count = lane_count + 1
            events.append(_name("thread_name", node, lane, f"worker {row.worker_pid}"))
        heapq.heappush(free, (end, lane))
        facts = {key: row[key] for key in ("task_id", "job_id", "state", "attempt_number")}
        events.append(
            {
                "ph": "X",
                "cat": f"task::{row.func_or_class_name}",
                "name": row.name,
                "pid": node,
                "tid": lane,
                "ts": start,
                "dur": end - start,
                "args": facts,
            }
        )
    return events


def _name(what: str, pid: int, tid: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": what, "pid": pid, "tid": tid, "args": {"name": name}}
