"""Joins the node's parts to each other, to its clients and to control."""

import functools
import itertools
import os
import time
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, Final

from skate import system
from skate.exceptions import RaySystemError, RuntimeEnvSetupError
from skate.node.actors import Actors
from skate.node.clients import Client, Worker, WorkerKind
from skate.node.ledger import Devices, Ledger
from skate.node.objects import Objects
from skate.node.output import OutputPipe
from skate.node.pool import IDLE_SECONDS, Pool
from skate.node.scheduler import Claim, Lease, Scheduler
from skate.node.tasks import Tasks
from skate.wire import messages as m
from skate.wire.board import Board
from skate.wire.connection import Connection, read_inbox
from skate.wire.loop import Loop
from skate.wire.packets import failure, maker_of

# Packets read from the inbox before other sockets get their turn.
_INBOX_TURN: Final = 256
# Workers' output is left in their pipes while this much waits for a slow driver.
_OUTPUT_BACKLOG: Final = 16 << 20
# When its job ends, an actor has this long to finish its call and run its exit handlers.
_GRACE_SECONDS: Final = 0.5


class Node:
    def __init__(
        self,
        loop: Loop,
        info: m.NodeInfo,
        session: bytes,
        tell_control: Callable[[m.Message], None],
    ) -> None:
        self.loop = loop
        self.info = info
        self.tell_control = tell_control
        self.jobs: dict[int, m.Job] = {}
        self.clients: dict[int, Client] = {}
        self.board = Board()
        self.new_process_number = itertools.count(1).__next__
        self.handlers: dict[type[m.Message], Callable[[Any, Any], None]] = {
            m.Ping: lambda _, ping: self.answer(m.Answer(ping.request)),
            m.Goodbye: lambda driver, _: self.end_job(driver.job.id),
            m.Preload: lambda _, hint: self.pool.preload.update(hint.modules),
            m.Lend: self._on_lend,
            m.CloseLine: lambda client, message: self._close_line(client, message.line),
            m.Cancel: self._on_cancel,
            m.CancelAtOwner: lambda _, message: self.tell(maker_of(message.id), message),
            m.Consumed: self._on_consumed,
        }
        for kind in (m.FindActor, m.KillActor, m.ListActors, m.ListNodes):
            self.handlers[kind] = lambda _, request: tell_control(request)
        self.control_handlers: dict[type[m.Message], Callable[[Any], None]] = {
            m.Nodes: self._on_nodes,
            m.Notice: lambda notice: self.notify(notice.job, notice.text),
        }
        self.pool = Pool(self)
        self.scheduler = Scheduler(Ledger(info.resources), self, max(2, system.cpu_count()))
        self.objects = Objects(self)
        self.tasks = Tasks(self)
        self.actors = Actors(self)
        self._session = session
        self._drivers: dict[int, Client] = {}
        self._notices: set[tuple[int, str]] = set()
        self._paused_pipes: dict[OutputPipe, int] = {}
        self._tidy_planned = False
        self._inbox, self._inbox_writer = system.packet_pair()
        loop.watch(self._inbox.fileno(), functools.partial(self._read_inbox, _INBOX_TURN))

    # ---- Clients

    def admit_driver(self, connection: Connection, hello: m.Hello) -> Client:
        job = hello.job
        job.id = len(self._drivers) + 1
        self.jobs[job.id] = job
        driver = self._drivers[job.id] = Client(self.new_process_number(), job, connection)
        env_vars = tuple(sorted(job.env_vars.items()))
        self.welcome(driver, env_vars, self.welcome_fds())
        self.loop.flush()
        self.pool.preload.update(hello.preload)
        ahead = min(self.pool.kept_idle, 2 * system.cpu_count())
        self.pool.start_up_to(WorkerKind(job.id, env_vars, 1), ahead)
        return driver

    def welcome_fds(self) -> list[int]:
        inbox = os.dup(self._inbox_writer.fileno())
        try:
            return [inbox, os.dup(self.objects.store.fd)]
        except OSError:
            os.close(inbox)
            raise

    def welcome(self, client: Client, env_vars: m.Pairs, fds: list[int]) -> None:
        self.clients[client.process] = client
        welcome = m.Welcome(client.process, self._session, client.job, self.info, env_vars)
        self.loop.send(client.events, welcome, fds)

    def tell(self, process: int, message: m.Message) -> None:
        if client := self.clients.get(process):
            self.loop.send(client.events, message)

    def answer(self, answer: m.Answer) -> None:
        self.tell(maker_of(answer.request), answer)

    def take_line_fd(self, client: Client, line: int) -> int | None:
        if not client.fds:
            error = RaySystemError("The node has run out of file descriptors; raise `ulimit -n`.")
            self.loop.send(client.events, m.LineBroken(line, failure(error)))
            return None
        client.lines.add(line)
        return client.fds.popleft()

    def end_job(self, job: int) -> None:
        if self.jobs.pop(job, None) is None:
            return
        workers = [worker for worker in self.pool.workers.values() if worker.job.id == job]
        for line in [id for id, line in self.tasks.lines.items() if line.owner.job.id == job]:
            self.tasks.close(line)
        self.tell_control(m.JobEnded(job))
        for worker in workers:
            self.pool.retire(worker, patient=False)
            self.loop.call_later(_GRACE_SECONDS, functools.partial(self.pool.kill, worker))

    def worker_died(self, worker: Worker, reason: str) -> None:
        # What it wrote before it died comes before its death.
        self._read_inbox(None)
        lease = self.scheduler.release(worker.process, time.monotonic())
        if worker.actor:
            self.actors.worker_died(worker, reason)
        elif lease:
            self.tasks.worker_died(worker, lease, reason)
        for line in list(worker.lines):
            self._close_line(worker, line)
        # A task worker that retires is not a failure, and the actors that it made live on.
        if worker.created_actors and (worker.actor or not worker.retiring):
            self.tell_control(m.OwnerDied(worker.process))
        del self.clients[worker.process]
        self.objects.forget_client(worker, reason)
        self.loop.close(worker.events)
        for fd in worker.fds:
            os.close(fd)

    def cannot_start(self, kind: WorkerKind, why: str) -> None:
        """Fail the work that waits for a kind of worker, unless one at work may yet take it."""
        text = f"No worker could be started: {why}."
        error = RuntimeEnvSetupError(text) if kind.env_vars else RaySystemError(text)
        working = any(
            lease.claim.kind == kind and not lease.claim.is_actor and not lease.lending
            for lease in self.scheduler.leases.values()
        )
        for claim in self.scheduler.waiting_for(kind):
            if claim.is_actor:
                self.actors.fail_to_start(claim.id, f"could not start. {text}")
            elif working:
                self.scheduler.recall_idle()
            else:
                self.tasks.fail(claim.id, error)

    def from_control(self, message: m.Message) -> None:
        if handler := self.control_handlers.get(type(message)):
            handler(message)
        else:
            assert isinstance(message, m.Answer)
            self.answer(message)

    def work(self) -> bool:
        """Do what the last events call for. Say whether there is more to do at once."""
        if self.scheduler.stale:
            self.scheduler.run(time.monotonic())
            self._plan_tidying()
        if self.objects.store.jobs:
            self.objects.store.step()
        return bool(self.objects.store.jobs or self.scheduler.stale)

    # ---- Output

    def print(self, job: int, output: m.Output) -> None:
        driver = self._drivers[job]
        if driver.job.log_to_driver:
            self.loop.send(driver.events, output)

    def notify(self, job: int, text: str) -> None:
        if (job, text) not in self._notices:
            self._notices.add((job, text))
            self.loop.send(self._drivers[job].events, m.Output(f"skate: {text}\n", True))

    def watch_output(self, job: int, pipe: OutputPipe) -> None:
        def read() -> None:
            if self._drivers[job].events.unsent_bytes > _OUTPUT_BACKLOG:
                self.loop.unwatch(pipe.fd)
                self._paused_pipes[pipe] = job
                self.loop.call_later(0.05, resume)
            elif pipe.read() is False:
                self.loop.unwatch(pipe.fd)

        def resume() -> None:
            if self._paused_pipes.pop(pipe, None):
                self.loop.watch(pipe.fd, read)

        self.loop.watch(pipe.fd, read)

    def unwatch_output(self, pipe: OutputPipe) -> None:
        self._paused_pipes.pop(pipe, None)
        self.loop.unwatch(pipe.fd)

    # ---- What the scheduler needs

    def has_work(self, claim: Claim) -> bool:
        return self.tasks.has_work(claim)

    def take_worker(self, claim: Claim, devices: Devices) -> int | None:
        worker = self.pool.take(claim.kind, devices, fresh=claim.is_actor)
        return worker.process if worker else None

    def need_workers(self, counts: Counter[Hashable]) -> None:
        for kind, count in counts.items():
            assert isinstance(kind, WorkerKind)
            if kind.job in self.jobs:
                self.pool.start_up_to(kind, min(count, self.scheduler.start_limit))

    def grant(self, lease: Lease) -> None:
        part = self.actors if lease.claim.is_actor else self.tasks
        part.grant(lease, self.pool.workers[lease.worker])

    def recall(self, lease: Lease, deadline: float) -> None:
        self.loop.send(self.pool.workers[lease.worker].orders, m.Recall(deadline))

    def covered(self, claim: Claim) -> None:
        self.tell(maker_of(claim.id), m.Covered(claim.id, claim.wanted))

    # ---- Messages

    def _read_inbox(self, most: int | None) -> None:
        for _ in itertools.repeat(None) if most is None else range(most):
            if (packet := read_inbox(self._inbox)) is None:
                return
            process, data, fds = packet
            if client := self.clients.get(process):
                client.fds += fds
                for message in client.decoder.feed(data):
                    self.handlers[type(message)](client, message)
            else:
                for fd in fds:
                    os.close(fd)

    def _on_lend(self, worker: Worker, message: m.Lend) -> None:
        # Even the briefest wait lets others have the CPU, or a task that polls would starve them.
        if not message.waiting and self.scheduler.stale:
            self.scheduler.run(time.monotonic())
        self.scheduler.lend(worker.process, message.waiting)

    def _close_line(self, client: Client, line: int) -> None:
        client.lines.discard(line)
        for part in (self.tasks, self.actors):
            if line in part.lines:
                part.close(line)

    def _on_cancel(self, _: Client, message: m.Cancel) -> None:
        for part in (self.tasks, self.actors):
            if message.line in part.lines:
                part.cancel(message)

    def _on_consumed(self, _: Client, message: m.Consumed) -> None:
        worker = None
        if message.line in self.tasks.lines:
            worker = self.tasks.running(message.line, message.ticket)
        elif message.line in self.actors.lines:
            worker = self.actors.lines[message.line].worker
        if worker:
            self.loop.send(worker.events, message)

    def _on_nodes(self, answer: m.Nodes) -> None:
        """Add what is free. A lease that runs no task is there for anyone to take."""
        free = Counter(self.scheduler.ledger.free)
        for lease in self.scheduler.leases.values():
            slot = self.pool.workers[lease.worker].slot
            if not lease.claim.is_actor and not lease.lending and not self.board.is_busy(slot):
                free.update(dict(lease.claim.shape.resources))
        free["object_store_memory"] = self.objects.store.allocator.free_bytes * m.RESOURCE_PARTS
        answer.available = dict(+free)
        self.answer(answer)

    def _plan_tidying(self) -> None:
        if not self._tidy_planned:
            self._tidy_planned = True
            self.loop.call_later(IDLE_SECONDS / 2, self._tidy)

    def _tidy(self) -> None:
        """The one periodic pass. It stops when there is nothing left for it to do."""
        self._tidy_planned = False
        if self.pool.retire_extras(time.monotonic()):
            self.scheduler.recall_idle()
            self._plan_tidying()
