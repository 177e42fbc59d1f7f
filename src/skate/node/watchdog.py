"""Ends tasks that run past their time, or that would run the machine out of memory."""

import os
import time
from typing import TYPE_CHECKING, Final

from skate.node.clients import Worker
from skate.system import machine
from skate.wire.messages import Cause, Deadline
from skate.wire.shapes import as_floats, is_kind

if TYPE_CHECKING:
    from skate.node.node import Node

_CALM_SECONDS: Final = 0.1
# Memory is watched more closely as it runs out, on the guess that it fills no faster than this.
_BYTES_A_SECOND: Final = 4 << 30
_TIGHT_SECONDS: Final = 0.01
# Ending a worker that holds less would not help: the memory is somebody else's.
_WORTH_ENDING: Final = 32 << 20
# The kernel's counts lag behind a victim's death, and must not condemn a second one.
_SETTLE_SECONDS: Final = 0.05
_STUCK_SECONDS: Final = 3.0
_PAUSE_SECONDS: Final = 10.0


class Watchdog:
    def __init__(self, node: "Node") -> None:
        self._node = node
        self._memory = machine.Memory()
        share = float(os.environ.get("RAY_memory_usage_threshold", "0.95"))  # noqa: SIM112
        if os.environ.get("RAY_memory_monitor_refresh_ms") == "0":  # noqa: SIM112
            share = 2.0
        self._threshold = share * self._memory.limit
        self._deadlines: dict[Worker, tuple[Deadline, float]] = {}
        # When each running task was first seen, by worker and ticket.
        self._running: dict[tuple[Worker, int], float] = {}
        self._victim: Worker | None = None
        self._settled_at = 0.0
        # After a kill no task starts until one of these ends, or the victim would die again.
        self._survivors: set[tuple[Worker, int]] = set()
        # Or until this time, since a survivor may be waiting for the victim in a way we cannot see.
        self._paused_until = 0.0
        self._stuck_since: dict[int, float] = {}
        node.handlers[Deadline] = self._on_deadline
        node.loop.call_later(_CALM_SECONDS, self._patrol)

    def _on_deadline(self, worker: Worker, deadline: Deadline) -> None:
        self._deadlines[worker] = (deadline, time.monotonic() + deadline.seconds)

    def _patrol(self) -> None:
        node, now = self._node, time.monotonic()
        board, leases = node.board, node.scheduler.task_leases
        busy = [w for w in map(node.pool.workers.__getitem__, leases) if board.is_busy(w.slot)]
        tasks = [(worker, board.last_ticket(worker.slot)) for worker in busy]
        self._running = {task: self._running.get(task, now) for task in tasks}
        self._enforce_deadlines(now)
        self._report_deadlocks(now)
        working = {task for task in tasks if not leases[task[0].process].lending}
        if node.scheduler.paused and (not self._survivors <= working or now > self._paused_until):
            node.scheduler.paused, node.scheduler.stale = False, True
        left = _BYTES_A_SECOND
        if busy or node.hosting.actors:
            left = int(self._threshold - self._memory.used())
        if self._victim and self._victim.process in node.pool.workers:
            self._settled_at = now + _SETTLE_SECONDS
        elif left < 0 and now >= self._settled_at:
            self._relieve(int(self._threshold) - left, working)
        node.loop.call_later(
            min(max(left / _BYTES_A_SECOND, _TIGHT_SECONDS), _CALM_SECONDS), self._patrol
        )

    def _enforce_deadlines(self, now: float) -> None:
        for worker, (deadline, when) in list(self._deadlines.items()):
            if (worker, deadline.ticket) not in self._running:
                del self._deadlines[worker]
            elif now >= when:
                worker.fate = (Cause.TIMEOUT, f"ran for longer than timeout_s={deadline.seconds:g}")
                worker.fated_ticket = deadline.ticket
                self._node.pool.kill(worker)

    def _relieve(self, used: int, working: set[tuple[Worker, int]]) -> None:
        node = self._node
        if node.objects.store.trim():
            return
        if idle := self._largest_idle_worker():
            self._victim = idle
            node.pool.kill(idle)
            return
        leases = node.scheduler.leases
        # Tasks that may be retried, newest first; then those that may not; then actors.
        ranks = {
            worker: (not leases[worker.process].claim.shape.once, since, ticket)
            for (worker, ticket), since in self._running.items()
        }
        actors = [hosted.worker for hosted in node.hosting.actors.values() if hosted.worker]
        sizes = {worker: machine.private_memory(worker.pid) for worker in (*ranks, *actors)}
        order = sorted(ranks, key=ranks.__getitem__, reverse=True)
        order += sorted(actors, key=sizes.__getitem__, reverse=True)
        victim = self._victim = next((w for w in order if sizes[w] >= _WORTH_ENDING), None)
        if victim is None:
            return
        earlier = self._survivors
        self._survivors = {
            task for task in working if task[0] is not victim and sizes[task[0]] >= _WORTH_ENDING
        }
        text = (
            f"was ended because its node was short of memory: {used >> 20} of "
            f"{self._memory.limit >> 20} MiB were in use, {sizes[victim] >> 20} of them by it"
        )
        victim.fate = (Cause.CROWDED if self._survivors - earlier else Cause.MEMORY, text)
        node.jobs.notify(victim.job, f"A worker (pid {victim.pid}) {text}.")
        if self._survivors:
            self._paused_until = time.monotonic() + _PAUSE_SECONDS
            node.scheduler.pause()
        node.pool.kill(victim)

    def _largest_idle_worker(self) -> Worker | None:
        """One that a finished task has left large, and that no call depends on."""
        node = self._node
        owners = {line.owner for line in node.tasks.lines.values() if line.claim.served}
        sizes = {
            worker: machine.private_memory(worker.pid)
            for worker in node.pool.workers.values()
            if not (
                worker.actor or worker.exited or worker in owners or node.board.is_busy(worker.slot)
            )
        }
        worker = max(sizes, key=sizes.__getitem__, default=None)
        if worker is None or sizes[worker] < 4 * _WORTH_ENDING:
            return None
        # Its actors live on, and a task that it has taken this instant is not to blame.
        worker.retiring, worker.fate = True, (Cause.CROWDED, "was ended to free memory")
        return worker

    def _report_deadlocks(self, now: float) -> None:
        """Tell of tasks that need what only waiting tasks hold, since those lend only CPU."""
        node, stuck = self._node, {}
        for claim in node.scheduler.starving:
            needs = {n for amounts in claim.options for n, _ in amounts if not is_kind(n, "CPU")}
            leases = node.scheduler.task_leases.values() if needs and claim.depth else ()
            holders = [lease for lease in leases if not needs.isdisjoint(dict(lease.amounts))]
            if holders and not claim.elsewhere and all(lease.lending for lease in holders):
                stuck[claim.id] = self._stuck_since.get(claim.id, now)
                if now - stuck[claim.id] > _STUCK_SECONDS and claim.id in node.tasks.lines:
                    pids = ", ".join(str(node.pool.workers[lease.worker].pid) for lease in holders)
                    text = (
                        f"A task that needs {as_floats(claim.shape.resources)} cannot start. "
                        f"That is held by tasks (pid {pids}) that are waiting for results."
                    )
                    node.jobs.notify(node.tasks.lines[claim.id].owner.job, text)
        self._stuck_since = stuck
