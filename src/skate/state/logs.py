"""Reads logs, which stay on the nodes that wrote them, except those of submitted jobs."""

import codecs
import io
import time
from collections import deque
from collections.abc import Iterator
from typing import Final, NamedTuple

from skate.state import listings, queries
from skate.state.reader import Reader
from skate.wire.ids import TaskID
from skate.wire.state_messages import LogPart, Question

_FOLLOW_SECONDS: Final = 0.2
STREAMS: Final = ("out", "err")


class Log(NamedTuple):
    node_id: str
    name: str
    # Only what this task printed.
    task: int = 0
    # It is a process's, which has none until it prints.
    optional: bool = False


def choose_node(reader: Reader, id: str | None, ip: str | None) -> str:
    """Return the living node whose id starts so, or that has the address, or else the head."""
    found = [
        info.id
        for info in listings.node_infos(reader).values()
        if not info.death
        and (info.id.startswith(id) if id else info.ip == ip if ip else info.is_head)
    ]
    if len(found) != 1:
        raise ValueError(f"{len(found)} living nodes match {id or ip or 'the head'}; give an id")
    return found[0]


def names(reader: Reader, node_id: str) -> list[str]:
    found = reader.survey(list[str], Question("logs"), node_id).get(node_id)
    if found is None:
        raise ValueError(f"The node {node_id} is not alive, and its logs cannot be read")
    return found


def of_process(node_id: str, pid: int, stream: str, task: int = 0) -> Log:
    if stream not in STREAMS:
        raise ValueError(f"A worker's log is 'out' or 'err', not {stream!r}")
    return Log(node_id, f"worker-{pid}.{stream}", task, optional=True)


def locate(reader: Reader, resource: str, id: str, stream: str) -> Log:
    """Find the log of a task or of an actor."""
    row = queries.get(reader, resource, id)
    if row is None:
        raise ValueError(f"There is no {resource[:-1]} {id}")
    pid = row.get("pid") or row.get("worker_pid")
    if not (row.node_id and pid):
        raise ValueError(f"The {resource[:-1]} {id} has no log: it is {row.state}, on no node")
    task = reader.number(TaskID, id) if resource == "tasks" else 0
    return of_process(row.node_id, pid, stream, task)


def stream(reader: Reader, log: Log, tail: int, follow: bool = False) -> Iterator[str]:
    _check_tail(tail)
    question = Question("log", text=log.name, about=log.task, tail=tail)
    while True:
        part = reader.survey(LogPart, question, log.node_id).get(log.node_id)
        if part:
            question.position, question.within, question.tail = part.position, part.within, -1
            if part.text:
                yield part.text
        elif log.name not in names(reader, log.node_id) and not log.optional:
            raise ValueError(f"The node {log.node_id} has no log named {log.name!r}")
        if not follow:
            return
        time.sleep(_FOLLOW_SECONDS)


def stream_of_job(reader: Reader, id: str, tail: int, follow: bool = False) -> Iterator[str]:
    from skate.jobs import listing, logs

    _check_tail(tail)
    if not (job := listing.find(reader, id)):
        raise ValueError(f"No submitted job has the id {id}")
    decode, offset = codecs.getincrementaldecoder("utf-8")("replace").decode, 0
    while True:
        is_last = not follow or job.is_over(reader)
        data, offset = logs.read(reader, job.submission.run, offset)
        if tail >= 0:
            data, tail = b"".join(deque(io.BytesIO(data), tail)), -1
        if text := decode(data, is_last):
            yield text
        if is_last:
            return
        time.sleep(_FOLLOW_SECONDS)


def _check_tail(tail: int) -> None:
    if type(tail) is not int or not -1 <= tail < 2**31:
        raise ValueError(f"tail is {tail!r}; give a number of lines, or -1 for all")


def read(reader: Reader, node_id: str, name: str, tail: int = 1000) -> str:
    return "".join(stream(reader, Log(node_id, name), tail))


def of_task(reader: Reader, task_id: str, tail: int = 1000) -> str:
    return _both_streams(reader, "tasks", task_id, tail)


def of_actor(reader: Reader, actor_id: str, tail: int = 1000) -> str:
    return _both_streams(reader, "actors", actor_id, tail)


def _both_streams(reader: Reader, resource: str, id: str, tail: int) -> str:
    found = (locate(reader, resource, id, name) for name in STREAMS)
    return "".join(text for log in found for text in stream(reader, log, tail))
