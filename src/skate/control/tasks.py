"""The task table: a bounded view of what owners, nodes and control itself have reported.

It records and never decides. Rows are replaced, never changed, so a subscriber's queue can share
them. Reports of tasks that are already over stay encoded until somebody looks.
"""

import heapq
import logging
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from operator import attrgetter
from typing import TYPE_CHECKING, Final

import msgspec
from msgspec.structs import replace

from skate.control.tallies import Tallies
from skate.wire import control_messages as c
from skate.wire.packets import COUNTER_BITS, NOTHING, encode, home_of, node_of
from skate.wire.records import (
    FAILED,
    FINISHED,
    LOST,
    RUNNING,
    WAITING,
    ActorSpec,
    Job,
    TaskKind,
    TaskRow,
    is_internal,
    kind_of,
)
from skate.wire.state_messages import CountTasks, TaskCounts

if TYPE_CHECKING:
    from skate.control.actors import Life
    from skate.control.control import Control

ENDED_KEPT: Final = 100_000
# Failures are kept apart, or a flood of successes would push them out.
FAILED_KEPT: Final = 10_000
# For a post-mortem, a few rows outlast their job: so many of each, and so many in all.
KEPT_OF_A_JOB: Final = 1000
KEPT_OF_ALL_JOBS: Final = 10_000
# A subscriber that falls further behind than this is told how many updates it missed.
QUEUED_UPDATES: Final = 10_000
# A job ends with its driver. Its workers have this long to report the calls that they made.
_LAST_WORDS_SECONDS: Final = 2.0

_log = logging.getLogger("skate")
_decode_rows = msgspec.msgpack.Decoder(list[TaskRow]).decode


_end_of = attrgetter("ended")


def _count_of(batch: c.TaskRows) -> int:
    return sum(batch.counts.values())


def _progress(row: TaskRow) -> tuple[int, int, int]:
    return row.attempt, row.state, row.spillbacks


def _is_of_kind(wanted: c.TaskFilter, encoded: bytes) -> bool:
    kind = kind_of(encoded)
    return (
        (wanted.drivers or kind.type != "DRIVER_TASK")
        and wanted.job in (None, kind.job)
        and wanted.actor in (None, kind.actor)
        and wanted.function in (None, kind.function, kind.name)
    )


class _Subscription:
    def __init__(self, node: int, request: c.Subscribe) -> None:
        self.node = node
        self.process = request.process
        self.filter = request.filter
        self.queue: deque[TaskRow] = deque(maxlen=QUEUED_UPDATES)
        self.missed = 0
        # The request to answer with the next update.
        self.poll = 0


class TaskTable:
    def __init__(self, control: "Control") -> None:
        self._control = control
        self._unfinished: dict[int, TaskRow] = {}
        self._ended: OrderedDict[int, TaskRow] = OrderedDict()
        self._failed: OrderedDict[int, TaskRow] = OrderedDict()
        self._of_ended_jobs: deque[TaskRow] = deque(maxlen=KEPT_OF_ALL_JOBS)
        self._tallies = Tallies()
        self._encoded: deque[c.TaskRows] = deque()
        self._encoded_count = 0
        self._by_owner: defaultdict[int, set[int]] = defaultdict(set)
        self._retried: dict[int, int] = {}
        # The node and pid of tickets that were seen running before their owner reported them.
        self._seen_running: OrderedDict[int, tuple[int, int]] = OrderedDict()
        self._subscriptions: dict[int, _Subscription] = {}
        # The last batch of rows from each node, and when each job that has ended is to be closed.
        self._serials: dict[int, int] = {}
        self._closing: dict[int, float] = {}
        control.handlers |= {
            c.TaskRows: self._on_rows,
            c.ListTasks: self._on_list,
            CountTasks: lambda reader, request: control.send(
                reader, TaskCounts(request.request, self._tallies.snapshot())
            ),
            c.AddTask: self._on_add,
            c.UpdateTask: self._on_update,
            c.Subscribe: self._on_subscribe,
            c.PollTasks: self._on_poll,
            c.Unsubscribe: self._on_unsubscribe,
        }

    def get(self, id: int) -> TaskRow | None:
        return self._unfinished.get(id) or self._ended.get(id) or self._failed.get(id)

    def update(self, id: int, if_state: int, if_attempt: int, **changes: object) -> TaskRow | None:
        """Change a row only if it is still as the caller saw it, and return the new one if so."""
        row = self.get(id)
        if row is None or (row.state, row.attempt) != (if_state, if_attempt):
            return None
        self._write(row := replace(row, **changes))
        return row

    def answer_polls(self) -> None:
        for subscription in self._subscriptions.values():
            if subscription.poll and subscription.queue:
                rows = list(subscription.queue)
                self._answer(subscription.node, subscription.poll, rows, subscription.missed)
                subscription.queue.clear()
                subscription.poll = subscription.missed = 0

    # ---- What control itself sees

    def job_started(self, job: Job, pid: int) -> None:
        kind = encode(TaskKind(job.id, job.driver, "DRIVER_TASK", "", ""))
        id = job.driver << COUNTER_BITS
        self._write(TaskRow(id, kind, NOTHING, 0, 0, RUNNING, node=home_of(id), pid=pid))

    def actor_created(self, spec: ActorSpec) -> None:
        if is_internal(spec.job.namespace):
            return
        name, resources = f"{spec.class_name}.__init__", spec.shape.resources
        kind = TaskKind(spec.job.id, 0, "ACTOR_CREATION_TASK", name, name, spec.id, resources)
        row = TaskRow(spec.id, encode(kind), spec.shown_args, *spec.parent, WAITING)
        row.dependencies, row.created = tuple(spec.dependencies), self._control.wall_clock()
        self._write(row)

    def actor_changed(self, spec: ActorSpec, life: "Life", state: int, error: str = "") -> None:
        row = self.get(spec.id)
        if row and (row.state, row.attempt) not in (
            (FINISHED, life.restarts),
            (state, life.restarts),
        ):
            row = replace(row, state=state, attempt=life.restarts, node=life.node, pid=life.pid)
            row.error, row.error_kind = error, "ActorDiedError" if error else ""
            if state <= RUNNING:
                row.began = row.ended = 0.0
            self._write(row)

    def note_running(self, node: int, running: dict[int, int]) -> None:
        for ticket, pid in running.items():
            row = self._unfinished.get(self._retried.get(ticket, ticket))
            if row is None or (row.ticket or row.id) != ticket:
                self._seen_running[ticket] = (node, pid)
                if len(self._seen_running) > ENDED_KEPT:
                    self._seen_running.popitem(last=False)
            elif row.state < RUNNING:
                self._write(replace(row, state=RUNNING, node=node, pid=pid))

    def node_died(self, node: int, name: str) -> None:
        self._unsubscribe_all(lambda subscription: subscription.node == node)
        self._serials.pop(node, None)
        owners = [owner for owner in self._by_owner if node_of(owner) == node]
        for owner in owners:
            self._tallies.owner_gone(owner, LOST)
        rows = self._unfinished
        lost = self._mark_lost(
            [rows[id] for owner in owners for id in sorted(self._by_owner[owner])]
        )
        if not self._has_crashed(node):
            return
        lost += self._mark_lost([row for row in rows.values() if row.node == node])
        holding = [row for row in self._ended.values() if row.node == node and row.blocks]

        def finish(copies: dict[int, int]) -> None:
            results = self._mark_lost(r for r in holding if not all(b in copies for b in r.blocks))
            text = "Marked LOST for the node %s: %d unfinished tasks, and %d whose results it held"
            _log.warning(text, name, lost, results)

        self._control.searches.start([block for row in holding for block in row.blocks], finish)

    def owner_died(self, process: int) -> None:
        self._unsubscribe_all(lambda subscription: subscription.process == process)
        self._abandon_calls_of(process)

    def reader_left(self, reader: int) -> None:
        self._unsubscribe_all(lambda subscription: subscription.node == reader)

    def job_ended(self, job: int) -> None:
        self._closing[job] = self._control.now + _LAST_WORDS_SECONDS
        for owner in list(self._by_owner):
            driver = self._unfinished.get(owner << COUNTER_BITS)
            if driver and kind_of(driver.kind).job == job:
                self._abandon_calls_of(owner)

    def tick(self) -> None:
        for job in [job for job, due in self._closing.items() if due <= self._control.now]:
            del self._closing[job]
            self._close(job)

    def _close(self, job: int) -> None:
        """Keep a few rows of a job that has ended. A detached actor's calls may go on."""
        if not self._control.actors.outlive(job):
            for row in [row for row in self._unfinished.values() if kind_of(row.kind).job == job]:
                self._abandon(row)
            for owner in self._tallies.owners_of(job):
                self._tallies.owner_gone(owner, FAILED)
        failed, ended = (
            [row for row in reversed(rows.values()) if kind_of(row.kind).job == job]
            for rows in (self._failed, self._ended)
        )
        causes_first = sorted(failed, key=lambda row: row.error_kind == "OwnerDiedError")
        kept = chain(causes_first[: KEPT_OF_A_JOB // 2], self._latest(ended, c.TaskFilter(job=job)))
        self._of_ended_jobs += sorted(islice(kept, KEPT_OF_A_JOB), key=_end_of)
        for row in (*failed, *ended):
            self._remove(row)
        self._encoded = deque(batch for batch in self._encoded if batch.job != job)
        self._encoded_count = sum(map(_count_of, self._encoded))

    # ---- Rows

    def _has_crashed(self, node: int) -> bool:
        """A node that was drained had finished its tasks, and has left their results elsewhere."""
        info = self._control.members.infos[node]
        return bool(info.death) and not info.was_drained

    def _abandon_calls_of(self, owner: int) -> None:
        self._tallies.owner_gone(owner, FAILED)
        for id in sorted(self._by_owner.get(owner, ())):
            self._abandon(self._unfinished[id])

    def _abandon(self, row: TaskRow) -> None:
        kind = kind_of(row.kind)
        if kind.type == "DRIVER_TASK":
            self._write(replace(row, state=FINISHED))
        else:
            why = "Its job ended." if kind.job in self._closing else "Its owner died."
            self._write(replace(row, state=FAILED, error=why, error_kind="OwnerDiedError"))

    def _candidates(self, wanted: c.TaskFilter) -> Iterator[TaskRow]:
        """Yield unfinished rows, then the latest to end, decoding no more than is taken."""
        if wanted.id is not None:
            if not self.get(wanted.id):
                self.decode_all()
            yield from filter(None, [self.get(wanted.id)])
        else:
            yield from self._unfinished.values()
            if wanted.unfinished or (wanted.state is not None and wanted.state < LOST):
                return
            streams: list[Iterable[TaskRow]] = [reversed(self._failed.values())]
            if wanted.state in (None, FINISHED):
                streams.append(self._latest(reversed(self._ended.values()), wanted))
            yield from heapq.merge(*streams, key=_end_of, reverse=True)
        if wanted.ended_jobs:
            yield from reversed(self._of_ended_jobs)

    def _latest(self, decoded: Iterable[TaskRow], wanted: c.TaskFilter) -> Iterable[TaskRow]:
        batches = (
            batch
            for batch in reversed(self._encoded)
            if any(_is_of_kind(wanted, kind) for kind in batch.counts)
        )
        rows = (row for batch in batches for row in reversed(_decode_rows(batch.complete)))
        fresh = (row for row in rows if not self.get(row.id))
        return heapq.merge(fresh, decoded, key=_end_of, reverse=True)

    def _mark_lost(self, rows: Iterable[TaskRow]) -> int:
        count = 0
        for row in rows:
            try:
                count += bool(self.update(row.id, row.state, row.attempt, state=LOST, node=0))
            except Exception:
                _log.exception("Could not mark the task %x as lost", row.id)
        return count

    def _on_rows(self, node: int, batch: c.TaskRows) -> None:
        control, job = self._control, batch.job
        if 0 < batch.serial <= self._serials.get(node, 0):
            return
        self._serials[node] = batch.serial
        if not (job in control.jobs.running or job in self._closing or control.actors.outlive(job)):
            return
        self._tallies.set_unreported(batch.owner, batch.unreported)
        for kind, count in batch.counts.items():
            self._tallies.add(kind, FINISHED, count)
        if batch.counts:
            self._encoded.append(batch)
            self._encoded_count += _count_of(batch)
            while self._encoded_count - _count_of(self._encoded[0]) >= ENDED_KEPT:
                self._encoded_count -= _count_of(self._encoded.popleft())
        if self._subscriptions:
            self.decode_all()
        self._merge(_decode_rows(batch.changed))

    def decode_all(self) -> None:
        self._encoded_count = 0
        while self._encoded:
            self._merge(_decode_rows(self._encoded.popleft().complete), counted=True)

    def _merge(self, rows: list[TaskRow], counted: bool = False) -> None:
        """Take an owner's word, unless the table already has something later."""
        for row in rows:
            counted_as = row.state if counted else None
            if seen := self._seen_running.pop(row.ticket or row.id, None):
                row.node, row.pid = seen
                row.state = max(row.state, RUNNING)
            if row.node and (row.state == RUNNING or row.blocks) and self._has_crashed(row.node):
                row.state, row.node = LOST, 0
            old = self.get(row.id)
            if old is None or _progress(row) > _progress(old):
                if old and old.attempt == row.attempt and row.state != LOST:
                    row.node, row.pid = row.node or old.node, row.pid or old.pid
                    row.began = row.began or old.began
                self._write(row, counted_as)

    def _write(self, row: TaskRow, counted_as: int | None = None) -> None:
        if old := self.get(row.id):
            self._remove(old)
            self._tallies.add(old.kind, old.state, -1)
        if counted_as != row.state:
            self._tallies.add(row.kind, row.state, +1)
            if counted_as is not None:
                self._tallies.add(row.kind, counted_as, -1)
        if row.state == RUNNING:
            row.began = row.began or self._control.wall_clock()
        if row.state >= LOST:
            row.ended = row.ended or self._control.wall_clock()
            succeeded = row.state == FINISHED
            rows, most = (self._ended, ENDED_KEPT) if succeeded else (self._failed, FAILED_KEPT)
            rows[row.id] = row
            if len(rows) > most:
                rows.popitem(last=False)
        else:
            self._unfinished[row.id] = row
            self._by_owner[kind_of(row.kind).owner].add(row.id)
            if row.ticket:
                self._retried[row.ticket] = row.id
        for subscription in self._subscriptions.values():
            if self._matches(subscription.filter, row):
                subscription.missed += len(subscription.queue) == QUEUED_UPDATES
                subscription.queue.append(row)

    def _remove(self, row: TaskRow) -> None:
        self._ended.pop(row.id, None)
        self._failed.pop(row.id, None)
        if self._unfinished.pop(row.id, None):
            self._retried.pop(row.ticket, None)
            owner = kind_of(row.kind).owner
            self._by_owner[owner].remove(row.id)
            if not self._by_owner[owner]:
                del self._by_owner[owner]

    def _matches(self, wanted: c.TaskFilter, row: TaskRow) -> bool:
        info = self._control.members.infos.get(row.node)
        return (
            wanted.state in (None, row.state)
            and wanted.id in (None, row.id)
            and wanted.node in (None, info.id if info else "")
            and wanted.parent in (None, row.parent)
            and _is_of_kind(wanted, row.kind)
        )

    # ---- Requests

    def _answer(
        self, node: int, request: int, rows: list[TaskRow], missed: int = 0, unknown: bool = False
    ) -> None:
        ids = self._control.members.node_ids({row.node for row in rows})
        self._control.send(node, c.Tasks(request, rows, ids, missed, unknown))

    def _on_list(self, node: int, request: c.ListTasks) -> None:
        wanted = request.filter
        matching = (row for row in self._candidates(wanted) if self._matches(wanted, row))
        self._answer(node, request.request, list(islice(matching, request.limit)))

    def _on_add(self, node: int, request: c.AddTask) -> None:
        if not self.get(request.row.id):
            self._write(request.row)
        self._answer(node, request.request, [request.row])

    def _on_update(self, node: int, request: c.UpdateTask) -> None:
        self.decode_all()
        changes: dict[str, object] = {"state": request.state}
        if request.node is not None:
            numbers = {info.id: info.number for info in self._control.members.infos.values()}
            changes["node"] = numbers.get(request.node, 0)
        row = self.update(request.task, request.if_state, request.if_attempt, **changes)
        self._answer(
            node, request.request, [row] if row else [], unknown=not self.get(request.task)
        )

    def _on_subscribe(self, node: int, request: c.Subscribe) -> None:
        self.decode_all()
        self._subscriptions.setdefault(request.request, _Subscription(node, request))
        self._answer(node, request.request, [])

    def _on_poll(self, node: int, request: c.PollTasks) -> None:
        if subscription := self._subscriptions.get(request.subscription):
            subscription.poll = request.request
        else:
            self._answer(node, request.request, [], unknown=True)

    def _on_unsubscribe(self, node: int, request: c.Unsubscribe) -> None:
        ended = self._subscriptions.pop(request.subscription, None)
        if ended and ended.poll:
            self._answer(node, ended.poll, [], unknown=True)
        self._answer(node, request.request, [])

    def _unsubscribe_all(self, doomed: Callable[[_Subscription], bool]) -> None:
        self._subscriptions = {id: s for id, s in self._subscriptions.items() if not doomed(s)}
