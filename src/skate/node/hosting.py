"""The actors that run on this node. Control decides which do, and whether they restart."""

import functools
import time
from typing import TYPE_CHECKING, Final

from msgspec.structs import replace

from skate.node.clients import Worker
from skate.node.pool import kind_for
from skate.node.scheduler import Claim, Lease
from skate.wire.board import MARKS
from skate.wire.control_messages import ActorExited, ActorStarted, StartActor, StopActor
from skate.wire.messages import BecomeActor, Constructed, Leaving
from skate.wire.packets import Packed, home_of
from skate.wire.records import ActorSpec
from skate.wire.shapes import ways_to_run

if TYPE_CHECKING:
    from skate.node.node import Node

# An actor reads its orders between calls. One that stays in a call this long is killed instead.
_HEED_SECONDS: Final = 5.0


def recipe_of(spec: ActorSpec) -> list[int]:
    """Return the objects, other than its class, that an actor is built from."""
    payloads = [payload for payload in (spec.args, spec.code) if isinstance(payload, Packed)]
    return [*spec.dependencies, *(id for payload in payloads for id in payload.children)]


class Hosted:
    """One incarnation of an actor."""

    def __init__(self, order: StartActor) -> None:
        spec = self.spec = order.spec
        self.incarnation = order.incarnation
        self.restarts = order.restarts
        self.claim = Claim(spec.id, spec.shape, kind_for(spec.job.id, spec.shape), is_actor=True)
        self.worker: Worker | None = None
        self.leaving: Leaving | None = None
        self.error: Packed | None = None
        self.homes = set(map(home_of, recipe_of(spec)))
        self.free_marks: list[int] = []
        self._used_marks = 0

    def take_mark(self) -> int:
        # Lines that share a mark can only make an unstarted call look started, which is safe.
        if self.free_marks:
            return self.free_marks.pop()
        self._used_marks += 1
        return min(self._used_marks, MARKS) - 1


class Hosting:
    def __init__(self, node: "Node") -> None:
        self.actors: dict[int, Hosted] = {}
        self._node = node
        self._directory = node.objects.directory
        node.handlers |= {Constructed: self._on_constructed, Leaving: self._on_leaving}
        node.control_handlers |= {StartActor: self._on_start, StopActor: self._on_stop}

    def grant(self, lease: Lease, worker: Worker) -> None:
        node, hosted = self._node, self.actors[lease.claim.id]
        hosted.worker, worker.actor = worker, hosted.spec.id
        node.loop.send(
            worker.orders,
            BecomeActor(replace(hosted.spec, code=b""), hosted.restarts, lease.devices),
        )
        node.control.send(ActorStarted(hosted.spec.id, hosted.incarnation, False, worker.pid))
        node.actors.connect_lines(hosted.spec.id)

    def fail_to_start(
        self, actor: int, reason: str, may_restart: bool = False, error: Packed | None = None
    ) -> None:
        hosted = self._remove(actor)
        news = ActorExited(
            actor, hosted.incarnation, reason, may_restart, never_started=True, error=error
        )
        self._node.control.send(news)

    def worker_died(self, worker: Worker, reason: str) -> None:
        hosted = self._remove(worker.actor)
        self._node.actors.worker_died(worker)
        news = ActorExited(worker.actor, hosted.incarnation, f"died: its process {reason}", True)
        news.error = hosted.error
        if left := hosted.leaving:
            news.reason, news.may_restart, news.init_failed = left.reason, False, left.init_failed
        self._node.control.send(news)

    def _remove(self, actor: int) -> Hosted:
        hosted = self.actors.pop(actor)
        self._node.scheduler.withdraw(hosted.claim)
        self._directory.forget(("hosted", actor))
        return hosted

    def _on_start(self, order: StartActor) -> None:
        node, spec = self._node, order.spec
        if spec.id in self.actors:
            # The last incarnation is still on its way out.
            if self.actors[spec.id].incarnation != order.incarnation:
                node.loop.call_later(0.01, lambda: self._on_start(order))
            return
        hosted = self.actors[spec.id] = Hosted(order)
        node.jobs.learn(spec.job)
        self._directory.hold(("hosted", spec.id), recipe_of(spec))
        self._directory.share(("hosted", spec.id), [(spec.class_key, spec.code)])
        if spec.is_async:
            node.pool.preload.add("skate.runtime.async_host")
        ways = ways_to_run(spec.shape, node.scheduler.ledger.total, node.bundles.reserved)
        hosted.claim.options = [ways[order.bundle]] if order.bundle in ways else []
        node.scheduler.demand(hosted.claim, 1, 0, time.monotonic())

    def _on_stop(self, order: StopActor) -> None:
        hosted = self.actors.get(order.actor)
        if hosted is None:
            return
        if hosted.worker is None:
            self.fail_to_start(order.actor, "was stopped before it started", may_restart=True)
        elif order.graceful:
            self._node.pool.retire(hosted.worker, patient=True)
            self._node.loop.call_later(_HEED_SECONDS, functools.partial(self._insist, hosted))
        elif not order.only_if_waiting:
            self._node.pool.kill(hosted.worker)

    def _insist(self, hosted: Hosted) -> None:
        if hosted.worker and not hosted.leaving:
            self._node.pool.kill(hosted.worker)

    def _on_constructed(self, worker: Worker, _: Constructed) -> None:
        node, hosted = self._node, self.actors[worker.actor]
        news = ActorStarted(worker.actor, hosted.incarnation, True, worker.pid)
        self._directory.forget(("hosted", worker.actor))
        # On this news the creator lets go of the arguments, so their homes must know our holds.
        node.objects.sharing.flush()
        node.peers.sync(hosted.homes, lambda: node.control.send(news))

    def _on_leaving(self, worker: Worker, message: Leaving) -> None:
        hosted = self.actors[worker.actor]
        if not hosted.leaving:
            hosted.leaving = message
            self._node.pool.retire(worker, patient=True)
