"""The task table: the cluster's record of its tasks, which can be read, written and followed."""

import dataclasses
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from skate.api import options as opts
from skate.api import session
from skate.exceptions import RaySystemError
from skate.runtime.arguments import place_arguments
from skate.runtime.core import Core
from skate.runtime.journal import Described, summarize
from skate.runtime.object_ref import ObjectRef, new_ref, resolve
from skate.wire import control_messages as c
from skate.wire.ids import ActorID, BaseID, JobID, TaskID, UniqueID
from skate.wire.messages import Answer
from skate.wire.packets import NOTHING, encode
from skate.wire.records import TASK_STATES, TaskKind, TaskRow, kind_of
from skate.wire.shapes import as_floats


class Reference(NamedTuple):
    """An argument that is an object reference. It does not keep the object alive."""

    object_id: str


class UnknownTask(KeyError):
    """The table has no such task."""


@dataclasses.dataclass(frozen=True)
class TaskRecord:
    task_id: str
    state: str
    node_id: str | None
    attempt: int
    spillbacks: int
    # The ids of the objects that it waits for.
    dependencies: list[str]
    job_id: str
    type: str
    function: str
    name: str
    parent_id: str | None
    # How many calls the parent, and this caller's handles on the actor, had made before.
    parent_counter: int
    actor_id: str | None
    actor_counter: int
    args: list[Any]
    kwargs: dict[str, Any]
    return_ids: list[str]
    resources: dict[str, float]
    pid: int | None
    error: str | None


def get_task(task_id: str | TaskID) -> TaskRecord:
    found = _list(c.TaskFilter(id=_number(TaskID, task_id)), 1)
    if not found:
        raise UnknownTask(f"The task table has no task {_hex(task_id)}")
    return found[0]


def list_tasks(
    *,
    state: str | None = None,
    node_id: str | None = None,
    job_id: str | None = None,
    actor_id: str | None = None,
    parent_id: str | TaskID | None = None,
    function: str | None = None,
    limit: int = 10_000,
) -> list[TaskRecord]:
    """Return the tasks that match every filter given: unfinished ones, then the latest to end."""
    if limit < 0:
        raise ValueError(f"limit is {limit}; use 0 or more")
    wanted = c.TaskFilter(
        state=None if state is None else _state(state),
        node=node_id,
        job=None if job_id is None else JobID.from_hex(job_id).int(),
        actor=None if actor_id is None else _number(ActorID, actor_id),
        parent=None if parent_id is None else _number(TaskID, parent_id),
        function=function,
    )
    return _list(wanted, limit)


def add_task(
    function: str,
    *,
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
    resources: dict[str, float] | None = None,
    state: str = "PENDING_NODE_ASSIGNMENT",
) -> TaskRecord:
    """Record work that something other than skate runs, as a child of the running task."""
    core, kwargs = session.core(), kwargs or {}
    amounts = tuple(sorted(opts.in_parts(resources or {}).items()))
    kind = TaskKind(core.job.id, core.process, "NORMAL_TASK", function, function, 0, amounts)
    shown, parent = summarize(args, kwargs), core.caller.count_child()
    row = TaskRow(core.next_id(), encode(kind), shown, *parent, _state(state))
    row.dependencies = tuple(v._id for v in (*args, *kwargs.values()) if type(v) is ObjectRef)
    return _records(core, core.link.ask(c.Tasks, c.AddTask, row))[0]


def update_task(
    task_id: str | TaskID, *, if_state: str, if_attempt: int, state: str, node_id: str | None = None
) -> bool:
    """Change a record if it is in that state and attempt, and say whether it was.

    `node_id=""` clears the node. Only the record changes, not the task.
    """
    core = session.core()
    if node_id and all(node.info.id != node_id for node in core.link.ask(c.Load, c.GetLoad).nodes):
        raise ValueError(f"The cluster has no node {node_id}")
    core.journal.flush()
    fields = (_number(TaskID, task_id), _state(if_state), if_attempt, _state(state), node_id)
    answer = core.link.ask(c.Tasks, c.UpdateTask, *fields)
    if answer.unknown:
        raise UnknownTask(f"The task table has no task {_hex(task_id)}")
    return bool(answer.rows)


class Subscription:
    """Every write to the table that matches, once and in order, from when this was made."""

    def __init__(self, *, state: str | None = None, node_id: str | None = None) -> None:
        # How many writes were dropped, oldest first, because this subscriber had fallen behind.
        self.missed = 0
        self._core = core = session.core()
        wanted = c.TaskFilter(state=None if state is None else _state(state), node=node_id)
        core.journal.flush()
        self._id = core.link.ask(c.Tasks, c.Subscribe, wanted, core.process).request
        self._next: ObjectRef[Any] | None = None
        self._closed = False

    def poll(self, timeout: float | None = None) -> list[TaskRecord]:
        """Wait for writes, and return all that have come: none, if the time ran out."""
        core = self._core
        if self._closed:
            return []
        if self._next is None:
            ref = self._next = new_ref(core, core.next_id(), 0)

            def settle(answer: Answer | None) -> None:
                resolve(ref, NOTHING, (answer,))

            core.link.ask_later(settle, c.PollTasks, self._id)
        if not core.wait_until_ready([self._next], 1, timeout):
            return []
        (answer,), self._next = self._next._kept, None
        if not isinstance(answer, c.Tasks) or answer.unknown:
            if self._closed:
                return []
            raise RaySystemError("The subscription has ended: the head stopped or was restarted.")
        self.missed += answer.missed
        return _records(core, answer)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._core.later(
                lambda: self._core.link.post(c.Unsubscribe(self._core.next_id(), self._id))
            )

    def __iter__(self) -> Iterator[TaskRecord]:
        while not self._closed:
            yield from self.poll()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _list(wanted: c.TaskFilter, limit: int) -> list[TaskRecord]:
    core = session.core()
    core.journal.flush()
    return _records(core, core.link.ask(c.Tasks, c.ListTasks, wanted, limit))


def _state(name: str) -> int:
    if name not in TASK_STATES:
        raise ValueError(f"{name!r} is not a task's state; use one of {', '.join(TASK_STATES)}")
    return TASK_STATES.index(name)


def _hex(id: str | BaseID) -> str:
    return id if isinstance(id, str) else id.hex()


def _number(kind: type[BaseID], id: str | BaseID) -> int:
    return kind.number_in(_hex(id), session.core().session)


def _records(core: Core, answer: c.Tasks) -> list[TaskRecord]:
    def spell(kind: type[BaseID], number: int) -> str:
        return kind.of(number, core.session).hex()

    records = []
    for row in answer.rows:
        kind = kind_of(row.kind)
        dependencies = [spell(UniqueID, id) for id in row.dependencies]
        args, kwargs = _arguments(row.args, dependencies)
        has_returns = kind.type in ("NORMAL_TASK", "ACTOR_TASK")
        record = TaskRecord(
            task_id=spell(TaskID, row.id),
            state=TASK_STATES[row.state],
            node_id=answer.node_ids.get(row.node),
            attempt=row.attempt,
            spillbacks=row.spillbacks,
            dependencies=dependencies,
            job_id=JobID.from_int(kind.job).hex(),
            type=kind.type,
            function=kind.function,
            name=kind.name,
            parent_id=spell(TaskID, row.parent) if row.parent else None,
            parent_counter=row.parent_counter,
            actor_id=spell(ActorID, kind.actor) if kind.actor else None,
            actor_counter=row.actor_counter,
            args=args,
            kwargs=kwargs,
            return_ids=[spell(UniqueID, id) for id in row.returns or [row.id] * has_returns],
            resources=as_floats(kind.resources),
            pid=row.pid or None,
            error=row.error or None,
        )
        records.append(record)
    return records


def _arguments(pickled: bytes, dependencies: list[str]) -> tuple[list[Any], dict[str, Any]]:
    try:
        packed = pickle.loads(pickled) or ()
    except Exception as error:  # Another job's classes, say.
        return [Described(f"unreadable here: {error!r}")], {}
    references = dependencies[: len(packed[2])] if isinstance(packed, list) else []
    args, kwargs = place_arguments(packed, list(map(Reference, references)))
    return list(args), dict(kwargs)
