"""Counts of tasks, the load of machines, metrics, and stacks."""

from collections import Counter, defaultdict
from typing import Any, TypeVar

import msgspec

from skate.state import listings, queries
from skate.state.reader import Reader, job_hex
from skate.state.rows import ObjectState
from skate.wire import state_messages as s
from skate.wire.records import TASK_STATES

T = TypeVar("T")


class TaskCount(msgspec.Struct):
    job_id: str
    type: str
    name: str
    states: dict[str, int]


class Stack(msgspec.Struct):
    node_id: str
    pid: int
    title: str
    text: str


def task_counts(reader: Reader) -> list[TaskCount]:
    """Count every task since the head started, whether or not the table still has its row."""
    return [
        TaskCount(job_hex(job), type, name, +Counter(dict(zip(TASK_STATES, counts, strict=True))))
        for job, type, name, counts in reader.ask(s.TaskCounts, s.CountTasks).counts
    ]


def machines(reader: Reader) -> dict[str, s.Machine]:
    return _heard(reader.survey(s.Machine, s.Question("machine")))


def metrics(reader: Reader) -> dict[str, list[s.Series]]:
    return _heard(reader.survey(list[s.Series], s.Question("metrics")))


def stacks(reader: Reader, node_id: str = "", pid: int = 0) -> list[Stack]:
    silent: list[str] = []
    found = listings.users_processes(reader, s.Question("stacks", pid), silent, node_id)
    actors = {a.id: a for a in reader.ask(s.ActorSummaries, s.GetActors).actors}
    running = queries.select(reader, "tasks", [("state", "=", "RUNNING")], queries.MOST_ROWS).rows
    names = {(task.node_id, task.worker_pid): task.name for task in running}
    result = [Stack("", 0, name, "It does not respond.\n") for name in silent]
    for node, process in found:
        title = "driver" if process.is_driver else "idle worker"
        if actor := actors.get(process.actor):
            title = f"actor {actor.class_name}" + f" {actor.name!r}" * bool(actor.name)
        elif process.ticket:
            title = f"task {names.get((node.id, process.pid), '')}".strip()
        text = "It does not respond: it is stopped, or is holding the GIL.\n"
        if process.finding:
            text = msgspec.msgpack.decode(process.finding, type=str)
        title = f"{title} (pid {process.pid} on {node.ip}, job {job_hex(process.job)})"
        result.append(Stack(node.id, process.pid, title, text))
    return result


def summarize(reader: Reader, resource: str, silent: list[str] | None = None) -> dict[str, Any]:
    """Return counts in the layout of Ray's summaries. Those who do not respond join `silent`."""
    if resource == "objects":
        rows = listings.objects(reader, [] if silent is None else silent)
        return {"cluster": _of_objects(list(rows))}
    return {"cluster": {"tasks": _of_tasks, "actors": _of_actors}[resource](reader)}


def _of_tasks(reader: Reader) -> dict[str, Any]:
    summary: dict[str, dict[str, Any]] = {}
    totals: Counter[str] = Counter()
    for count in task_counts(reader):
        new = {"func_or_class_name": count.name, "type": count.type, "state_counts": Counter()}
        summary.setdefault(count.name, new)["state_counts"].update(count.states)
        totals[count.type] += sum(count.states.values())
    return {
        "summary": summary,
        "total_tasks": totals["NORMAL_TASK"],
        "total_actor_tasks": totals["ACTOR_TASK"],
        "total_actor_scheduled": totals["ACTOR_CREATION_TASK"],
        "summary_by": "func_name",
    }


def _of_actors(reader: Reader) -> dict[str, Any]:
    states: defaultdict[str, Counter[str]] = defaultdict(Counter)
    actors = listings.users_actors(reader)
    for actor in actors:
        states[actor.class_name][actor.state] += 1
    summary = {name: {"class_name": name, "state_counts": c} for name, c in states.items()}
    return {"summary": summary, "total_actors": len(actors), "summary_by": "class"}


def _of_objects(rows: list[ObjectState]) -> dict[str, Any]:
    sizes = {row.object_id: row.object_size or 0 for row in rows}
    totals = {"total_objects": len(sizes), "total_size_mb": sum(sizes.values()) / 2**20}
    counts = {
        "total_num_workers": len({(row.node_id, row.pid) for row in rows if row.pid}),
        "total_num_nodes": len({row.node_id for row in rows}),
        "task_state_counts": Counter(row.task_status for row in rows),
        "ref_type_counts": Counter(row.reference_type for row in rows),
    }
    summary = {"disabled": totals | counts}
    return {"summary": summary, **totals, "callsite_enabled": False, "summary_by": "callsite"}


def _heard(findings: dict[str, T | None]) -> dict[str, T]:
    return {node: finding for node, finding in findings.items() if finding is not None}
