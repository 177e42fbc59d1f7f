"""Carries out the scheduler's decisions, and tells it what it needs to know."""

import time
from collections import Counter
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

from skate import system
from skate.exceptions import RayError, RaySystemError, RuntimeEnvSetupError
from skate.node.clients import Client, Worker, WorkerKind
from skate.node.ledger import Devices
from skate.node.scheduler import Claim, Lease
from skate.system import machine
from skate.wire import messages as m
from skate.wire.packets import failure
from skate.wire.records import Env

if TYPE_CHECKING:
    from skate.node.node import Node


class Dispatch:
    def __init__(self, node: "Node") -> None:
        self._node = node
        node.handlers |= {
            m.Preload: self._on_preload,
            m.Lend: self._on_lend,
            m.SettingUp: lambda worker, news: setattr(worker, "setting_up", news),
        }

    def has_work(self, claim: Claim) -> bool:
        return system.has_unread(self._node.tasks.lines[claim.id].sock.fileno())

    def is_set_up(self, claim: Claim) -> bool:
        return not claim.options or self._node.environments.get(claim.shape.env) is not None

    def take_worker(self, claim: Claim, devices: Devices) -> int | None:
        worker = self._node.pool.take(claim.kind, devices, fresh=claim.is_actor)
        return worker.process if worker else None

    def need_workers(self, counts: Counter[Hashable]) -> None:
        for kind, count in counts.items():
            assert isinstance(kind, WorkerKind)
            self._node.pool.start_up_to(kind, min(count, self._node.scheduler.start_limit))

    def grant(self, lease: Lease) -> None:
        part = self._node.hosting if lease.claim.is_actor else self._node.tasks
        part.grant(lease, self._node.pool.workers[lease.worker])

    def recall(self, lease: Lease, deadline: float) -> None:
        self._node.loop.send(self._node.pool.workers[lease.worker].orders, m.Recall(deadline))

    def covered(self, claim: Claim) -> None:
        self._node.tasks.lines[claim.id].owner.tell(m.Covered(claim.id, claim.wanted))

    def spill(self, claim: Claim, promised: int) -> None:
        line = self._node.tasks.lines[claim.id]
        if claim.id > 0 and (line.remotes or claim.shape.near):
            self._node.spilling.send_some(line, promised)

    def reschedule_in(self, seconds: float) -> None:
        self._node.loop.call_later(seconds, lambda: setattr(self._node.scheduler, "stale", True))

    def cannot_start(self, kind: WorkerKind, why: str) -> None:
        """Fail the work that waits for a kind of worker, unless one at work may yet take it."""
        text = f"No worker could be started: {why}"
        error = RaySystemError(text) if kind.env == Env() else RuntimeEnvSetupError(text)
        leases = self._node.scheduler.task_leases.values()
        if working := any(lease.claim.kind == kind and not lease.lending for lease in leases):
            self._node.scheduler.recall_idle()
        self.fail_waiting(kind.__eq__, error, spare_tasks=working)

    def fail_waiting(
        self, needs: Callable[[Any], bool], error: RayError, spare_tasks: bool = False
    ) -> None:
        for claim in self._node.scheduler.waiting():
            if needs(claim.kind) and claim.is_actor:
                self._node.hosting.fail_to_start(claim.id, "could not start", error=failure(error))
            elif needs(claim.kind) and not spare_tasks:
                self._node.tasks.fail(self._node.tasks.lines[claim.id], failure(error))

    def fail_for_hook(self, worker: Worker, lease: Lease, how: str) -> None:
        error = failure(RuntimeEnvSetupError(f"worker_process_setup_hook failed:\n{how}"))
        if worker.actor:
            self._node.hosting.actors[worker.actor].error = error
        elif line := self._node.tasks.lines.get(lease.claim.id):
            self._node.tasks.fail(line, error)

    def _on_preload(self, client: Client, hint: m.Preload) -> None:
        self._node.pool.add_preloads(hint.modules)
        if hint.warm_up:
            ahead = min(self._node.pool.cpus, 2 * machine.cpu_count())
            self._node.pool.start_up_to(WorkerKind(client.job.id, client.job.env, 1), ahead)

    def _on_lend(self, worker: Worker, message: m.Lend) -> None:
        # Even the briefest wait lets others have the CPU, or a task that polls would starve them.
        if not message.waiting and self._node.scheduler.stale and not self._node.winding_down:
            self._node.scheduler.run(time.monotonic())
        self._node.scheduler.lend(worker.process, message.waiting)
