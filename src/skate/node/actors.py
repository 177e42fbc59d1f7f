"""The node's part in actors: it hosts them, joins callers' lines to them, and keeps their recipes.

Control decides where an actor runs and whether it restarts.
"""

import os
import time
from collections import defaultdict
from typing import TYPE_CHECKING

from skate.exceptions import TaskCancelledError
from skate.node.clients import Client, Worker
from skate.node.pool import kind_for
from skate.node.scheduler import Claim, Lease
from skate.wire.board import MARKS
from skate.wire.messages import (
    ActorDown,
    ActorExited,
    ActorSpec,
    ActorUnreferenced,
    Attach,
    BecomeActor,
    Cancel,
    CloseLine,
    Constructed,
    CreateActor,
    Deliver,
    Leaving,
    LineBroken,
    OpenActorLine,
    StartActor,
    StopActor,
    WatchActor,
)
from skate.wire.packets import RAISED, Packed, Reply, encode, failure

if TYPE_CHECKING:
    from skate.node.node import Node


class ActorLine:
    __slots__ = ("actor", "cancelled", "fd", "group", "id", "mark", "owner", "started", "worker")

    def __init__(self, request: OpenActorLine, owner: Client, fd: int) -> None:
        self.id = request.line
        self.owner = owner
        self.actor = request.actor
        self.group = request.group
        # Held here until the actor has a worker.
        self.fd: int | None = fd
        self.cancelled: list[int] = []
        self.worker: Worker | None = None
        self.mark = 0
        # The highest ticket that was started, once the worker has died.
        self.started: int | None = None


class Hosted:
    """One incarnation of an actor on this node."""

    def __init__(self, spec: ActorSpec, restarts: int) -> None:
        self.spec = spec
        self.restarts = restarts
        self.claim = Claim(spec.id, spec.shape, kind_for(spec.job, spec.shape), is_actor=True)
        self.worker: Worker | None = None
        self.leaving: Leaving | None = None
        self.free_marks: list[int] = []
        self.used_marks = 0

    def take_mark(self) -> int:
        # Lines that share a mark can only make an unstarted call look started, which is safe.
        if self.free_marks:
            return self.free_marks.pop()
        self.used_marks += 1
        return min(self.used_marks, MARKS) - 1


class Actors:
    def __init__(self, node: "Node") -> None:
        self.lines: dict[int, ActorLine] = {}
        self.hosted: dict[int, Hosted] = {}
        self._node = node
        self._lines_to: defaultdict[int, dict[int, ActorLine]] = defaultdict(dict)
        # The actors created here. Each one's id is also that of an object which its handles hold.
        self._tokens: set[int] = set()
        node.handlers |= {
            CreateActor: self._on_create,
            OpenActorLine: self._on_open,
            Constructed: self._on_constructed,
            Leaving: self._on_leaving,
        }
        node.control_handlers |= {
            StartActor: self._on_start,
            StopActor: self._on_stop,
            ActorDown: self._on_down,
        }

    def object_freed(self, id: int) -> None:
        if id in self._tokens:
            self._tokens.remove(id)
            self._node.tell_control(ActorUnreferenced(id))

    def grant(self, lease: Lease, worker: Worker) -> None:
        hosted = self.hosted[lease.claim.id]
        hosted.worker, worker.actor = worker, hosted.spec.id
        self._node.loop.send(
            worker.orders, BecomeActor(hosted.spec, hosted.restarts, lease.devices)
        )
        for line in self._lines_to[hosted.spec.id].values():
            self._attach(line, hosted)

    def cancel(self, message: Cancel) -> None:
        line = self.lines[message.line]
        if line.worker:
            self._node.loop.send(line.worker.events, message)
        elif line.fd is not None:
            line.cancelled.append(message.ticket)
            reply = Reply(message.ticket, (failure(TaskCancelledError()),), RAISED)
            self._node.loop.send(line.owner.events, Deliver(line.id, encode(reply), []))

    def close(self, line_id: int) -> None:
        line = self.lines.pop(line_id)
        del self._lines_to[line.actor][line_id]
        if not self._lines_to[line.actor]:
            del self._lines_to[line.actor]
        if line.fd is not None:
            os.close(line.fd)
        if line.worker:
            if line.mark < MARKS - 1:
                self.hosted[line.actor].free_marks.append(line.mark)
            self._node.loop.send(line.worker.events, CloseLine(line_id))

    def fail_to_start(self, actor: int, reason: str) -> None:
        hosted = self.hosted.pop(actor)
        self._node.scheduler.withdraw(hosted.claim)
        self._node.tell_control(ActorExited(actor, hosted.restarts, reason, may_restart=False))

    def worker_died(self, worker: Worker, reason: str) -> None:
        hosted = self.hosted.pop(worker.actor)
        self._node.scheduler.withdraw(hosted.claim)
        for line in self._lines_to.get(worker.actor, {}).values():
            if line.worker is worker:
                line.worker = None
                line.started = self._node.board.mark(worker.slot, line.mark)
        if left := hosted.leaving:
            news = ActorExited(worker.actor, hosted.restarts, left.reason, False, left.init_failed)
        else:
            news = ActorExited(worker.actor, hosted.restarts, f"died: its process {reason}", True)
        self._node.tell_control(news)

    def _on_create(self, client: Client, message: CreateActor) -> None:
        spec, directory = message.spec, self._node.objects.directory
        client.created_actors = True
        self._tokens.add(spec.id)
        inside = spec.args.children if isinstance(spec.args, Packed) else ()
        directory.hold(("recipe", spec.id), [spec.class_key, *inside, *spec.dependencies])
        if spec.detached:
            directory.hold(("detached", spec.id), [spec.id])
        self._node.tell_control(message)

    def _on_open(self, client: Client, message: OpenActorLine) -> None:
        if (fd := self._node.take_line_fd(client, message.line)) is None:
            return
        line = self.lines[message.line] = ActorLine(message, client, fd)
        self._lines_to[message.actor][message.line] = line
        if (hosted := self.hosted.get(message.actor)) and hosted.worker:
            self._attach(line, hosted)
        self._node.tell_control(WatchActor(message.actor))

    def _attach(self, line: ActorLine, hosted: Hosted) -> None:
        worker = hosted.worker
        if line.fd is None or worker is None:
            return
        line.worker, line.mark = worker, hosted.take_mark()
        if line.mark < MARKS - 1:
            self._node.board.clear_mark(worker.slot, line.mark)
        self._node.loop.send(
            worker.orders, Attach(line.id, line.group, line.mark, line.cancelled), [line.fd]
        )
        line.fd = None

    def _on_constructed(self, worker: Worker, _: Constructed) -> None:
        if not self.hosted[worker.actor].spec.max_restarts:
            self._node.objects.directory.forget(("recipe", worker.actor))

    def _on_leaving(self, worker: Worker, message: Leaving) -> None:
        hosted = self.hosted[worker.actor]
        if not hosted.leaving:
            hosted.leaving = message
            self._node.pool.retire(worker, patient=True)

    def _on_start(self, message: StartActor) -> None:
        node, spec = self._node, message.spec
        hosted = self.hosted[spec.id] = Hosted(spec, message.restarts)
        if spec.is_async:
            node.pool.preload.add("skate.runtime.async_host")
        # It takes no resources until its arguments are ready: they may need those to be computed.
        unready = [None, *spec.dependencies]

        def count_down(*_: object) -> None:
            unready.pop()
            if not unready and self.hosted.get(spec.id) is hosted:
                node.scheduler.demand(hosted.claim, 1, 0, time.monotonic())

        for id in spec.dependencies:
            node.objects.directory.when_ready(id, count_down)
        count_down()

    def _on_stop(self, message: StopActor) -> None:
        hosted = self.hosted.get(message.actor)
        if hosted is None:
            return
        if hosted.worker is None:
            self.fail_to_start(message.actor, "was killed before it started")
        elif message.graceful:
            self._node.pool.retire(hosted.worker, patient=True)
        else:
            self._node.pool.kill(hosted.worker)

    def _on_down(self, message: ActorDown) -> None:
        node = self._node
        for line in list(self._lines_to.get(message.actor, {}).values()):
            if line.started is not None or not message.restarting:
                news = LineBroken(line.id, message.error, line.started or 0, message.restarting)
                node.loop.send(line.owner.events, news)
        if not message.restarting:
            node.objects.directory.forget(("recipe", message.actor))
            node.objects.directory.forget(("detached", message.actor))
