"""The table of actors: their names, where they run, and whether one that has died restarts."""

from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Final

from skate.exceptions import (
    ActorDiedError,
    ActorUnavailableError,
    ActorUnschedulableError,
    RayError,
)
from skate.wire import messages as m
from skate.wire.ids import ActorID
from skate.wire.packets import Packed, failure, maker_of
from skate.wire.shapes import explain_infeasible, is_feasible

if TYPE_CHECKING:
    from skate.control.control import Control

_EPITAPHS_KEPT: Final = 10_000


class Actor:
    __slots__ = ("node", "restarts", "spec", "watchers")

    def __init__(self, spec: m.ActorSpec, creator: str) -> None:
        self.spec = spec
        self.restarts = 0
        self.node: str | None = None
        # The nodes to tell when it goes down.
        self.watchers = {creator}


class ActorTable:
    def __init__(self, control: "Control") -> None:
        self.living: dict[int, Actor] = {}
        self._control = control
        self._send = control.send
        self._names: dict[tuple[str, str], Actor] = {}
        # Why the most recent dead died.
        self._epitaphs: OrderedDict[int, Packed] = OrderedDict()
        control.handlers |= {
            m.CreateActor: self._on_create,
            m.FindActor: self._on_find,
            m.ListActors: lambda node, r: self._send(node, m.ActorNames(r.request, [*self._names])),
            m.KillActor: self._on_kill,
            m.WatchActor: self._on_watch,
            m.ActorExited: self._on_exit,
            m.ActorUnreferenced: self._on_unreferenced,
            m.OwnerDied: self._on_owner_died,
            m.JobEnded: self._on_job_ended,
        }

    def _on_create(self, node: str, message: m.CreateActor) -> None:
        spec = message.spec
        actor = self.living[spec.id] = Actor(spec, node)
        holder = self._names.setdefault((spec.namespace, spec.name), actor) if spec.name else actor
        if holder is actor:
            self._place(actor)
        else:
            self._end(actor, "was never created: its name was taken")
        if spec.name:
            self._send(node, m.ActorFound(message.request, holder.spec.id, holder.spec.interface))

    def _on_find(self, node: str, message: m.FindActor) -> None:
        actor = self._names.get((message.namespace, message.name))
        found = (actor.spec.id, actor.spec.interface) if actor else (0, b"")
        self._send(node, m.ActorFound(message.request, *found))

    def _on_kill(self, node: str, message: m.KillActor) -> None:
        if actor := self.living.get(message.actor):
            if message.no_restart or not self._may_restart(actor):
                self._end(actor, "was killed by `kill`")
            elif actor.node:
                self._send(actor.node, m.StopActor(actor.spec.id, graceful=False))
        self._send(node, m.Answer(message.request))

    def _on_watch(self, node: str, message: m.WatchActor) -> None:
        if actor := self.living.get(message.actor):
            actor.watchers.add(node)
        else:
            error = self._epitaphs.get(message.actor) or failure(
                ActorDiedError(error_msg="The actor has been dead for some time.")
            )
            self._send(node, m.ActorDown(message.actor, error, restarting=False))

    def _on_exit(self, _: str, message: m.ActorExited) -> None:
        actor = self.living.get(message.actor)
        if actor is None or actor.restarts != message.restarts:
            return
        actor.node = None
        if not message.may_restart or not self._may_restart(actor):
            self._end(actor, message.reason, init_failed=message.init_failed)
            return
        text = f"The actor {actor.spec.class_name} {message.reason}. It is being restarted."
        self._announce(actor, failure(ActorUnavailableError(self._hex(actor), text)), True)
        actor.restarts += 1
        self._place(actor)

    def _on_unreferenced(self, _: str, message: m.ActorUnreferenced) -> None:
        if actor := self.living.get(message.actor):
            self._end(actor, "ended, since no handle to it was left", graceful=True)

    def _on_owner_died(self, _: str, message: m.OwnerDied) -> None:
        reason = "ended with the process that created it"
        self._end_all(lambda spec: maker_of(spec.id) == message.process, reason)

    def _on_job_ended(self, _: str, message: m.JobEnded) -> None:
        self._end_all(lambda spec: spec.job == message.job, "ended with its job")

    def _end_all(self, doomed: Callable[[m.ActorSpec], bool], reason: str) -> None:
        for actor in list(self.living.values()):
            if not actor.spec.detached and doomed(actor.spec):
                self._end(actor, reason, graceful=True)

    @staticmethod
    def _may_restart(actor: Actor) -> bool:
        return actor.spec.max_restarts < 0 or actor.restarts < actor.spec.max_restarts

    def _place(self, actor: Actor) -> None:
        spec, nodes = actor.spec, self._control.nodes.values()
        if node := next((node for node in nodes if is_feasible(spec.shape, node)), None):
            actor.node = node.id
            self._send(node.id, m.StartActor(spec, actor.restarts))
            return
        text = explain_infeasible(f"the actor {spec.class_name}", spec.shape, nodes)
        if spec.shape.must_exist:
            self._bury(actor, ActorUnschedulableError(text))
        else:
            for watcher in actor.watchers:
                self._send(watcher, m.Notice(spec.job, f"{text} It will wait."))

    def _end(
        self, actor: Actor, reason: str, graceful: bool = False, init_failed: bool = False
    ) -> None:
        if actor.node:
            self._send(actor.node, m.StopActor(actor.spec.id, graceful))
        text = f"The actor {actor.spec.class_name} {reason}"
        self._bury(actor, ActorDiedError(self._hex(actor), text, init_failed))

    def _bury(self, actor: Actor, error: RayError) -> None:
        spec = actor.spec
        del self.living[spec.id]
        if self._names.get((spec.namespace, spec.name)) is actor:
            del self._names[spec.namespace, spec.name]
        self._epitaphs[spec.id] = failure(error)
        if len(self._epitaphs) > _EPITAPHS_KEPT:
            self._epitaphs.popitem(last=False)
        self._announce(actor, self._epitaphs[spec.id], False)

    def _announce(self, actor: Actor, error: Packed, restarting: bool) -> None:
        for node in actor.watchers:
            self._send(node, m.ActorDown(actor.spec.id, error, restarting))

    def _hex(self, actor: Actor) -> str:
        return ActorID.of(actor.spec.id, self._control.session).hex()
