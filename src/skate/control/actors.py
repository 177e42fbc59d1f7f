"""The table of actors: their names, where they run, and whether one that has died restarts."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable
from itertools import chain
from typing import TYPE_CHECKING, Final, TypeVar

import msgspec

from skate.control.books import Books
from skate.exceptions import ActorDiedError, ActorUnavailableError
from skate.wire import control_messages as c
from skate.wire.ids import ActorID
from skate.wire.messages import Answer
from skate.wire.packets import Packed, failure, home_of, node_of
from skate.wire.records import FAILED, FINISHED, QUEUED, RUNNING, ActorSpec, Amounts, Shape
from skate.wire.state_messages import ActorSummaries, ActorSummary, GetActors

if TYPE_CHECKING:
    from skate.control.control import Control

K = TypeVar("K")

_EPITAPHS_KEPT: Final = 10_000
# An actor that has waited this long for its node's tasks may move to a node that has room.
_PATIENCE_SECONDS: Final = 0.3


class Life(msgspec.Struct):
    """The part of an actor's record that changes."""

    id: int
    ready: bool = False
    restarts: int = 0
    incarnation: int = 0
    node: int = 0
    bundle: int = -1
    held: Amounts = ()
    started: bool = False
    constructed: bool = False
    error: Packed | None = None
    # This incarnation has been told to die, which its node may have missed.
    doomed: bool = False
    # The last request to kill it, which may be sent again.
    killed_by: int = 0
    # Of its latest process.
    pid: int = 0
    created: float = 0.0


class Actor:
    __slots__ = ("life", "spec", "watchers")

    def __init__(self, spec: ActorSpec, life: Life) -> None:
        self.spec = spec
        self.life = life
        self.watchers: set[int] = set()

    def summary(self) -> ActorSummary:
        spec, life = self.spec, self.life
        state = "RESTARTING" if life.restarts else "PENDING_CREATION"
        if life.constructed or not life.ready:
            state = "ALIVE" if life.ready else "DEPENDENCIES_UNREADY"
        return ActorSummary(
            *(spec.id, spec.job.id, spec.class_name, spec.name, spec.namespace, spec.detached),
            *(spec.shape, spec.dependencies, state, life.started, life.held),
            *(life.node, life.pid, life.restarts),
            life.error.error or "" if life.error else "",
            life.created,
        )


class ActorTable:
    def __init__(self, control: "Control") -> None:
        self.living: dict[int, Actor] = {}
        self.names: dict[tuple[str, str], Actor] = {}
        self._control = control
        self._members = control.members
        self._by_owner: defaultdict[int, set[int]] = defaultdict(set)
        self._by_job: defaultdict[int, set[int]] = defaultdict(set)
        self._by_group: defaultdict[str, set[int]] = defaultdict(set)
        self._waiting: defaultdict[Shape, OrderedDict[int, Actor]] = defaultdict(OrderedDict)
        self._told_infeasible: set[tuple[int, Shape]] = set()
        # When each actor that has a node, and has not started there, was sent to it.
        self._placed_at: dict[int, float] = {}
        # Why the most recent dead died. Stored, or a creation that is sent again would revive one.
        self._epitaphs = OrderedDict(control.restore("epitaph", tuple[int, Packed]))
        self._dead: deque[ActorSummary] = deque(maxlen=_EPITAPHS_KEPT)
        control.handlers |= {
            GetActors: self._on_get,
            c.CreateActor: self._on_create,
            c.ActorReady: self._on_ready,
            c.FindActor: self._on_find,
            c.ListActors: lambda node, r: control.send(
                node, c.ActorNames(r.request, [*self.names])
            ),
            c.KillActor: self._on_kill,
            c.WatchActor: self._on_watch,
            c.ActorStarted: self._on_started,
            c.ActorExited: self._on_exited,
            c.ActorUnreferenced: self._on_unreferenced,
        }
        self._restore()

    def waiting_counts(self) -> dict[Shape, int]:
        return {shape: len(actors) for shape, actors in self._waiting.items()}

    def outlive(self, job: int) -> bool:
        """Say whether any actor of a job that has ended is still there."""
        return job in self._by_job

    def first_waiting(self, shape: Shape) -> ActorSpec:
        return next(iter(self._waiting[shape].values())).spec

    def place_waiting(self) -> None:
        for shape in list(self._waiting):
            while (actors := self._waiting.get(shape)) and self._place(next(iter(actors.values()))):
                pass

    def tick(self) -> None:
        now, no_room = self._control.now, set()
        for id, placed_at in self._placed_at.items():
            actor = self.living[id]
            shape, life = actor.spec.shape, actor.life
            books = self._members.books[life.node]
            blocked = any(
                books.free(name) < 0 or (name == "GPU" and not books.devices_suffice())
                for name, _ in life.held
            )
            if (
                dict(life.held).get("GPU", 0) > books.gpu_room
                and now - placed_at > _PATIENCE_SECONDS
            ):
                # No task's end will make room, and it must not keep what else it has booked.
                self._placed_at[id] = now
                self._control.send(life.node, c.StopActor(id, only_if_waiting=True))
            elif blocked and now - placed_at > _PATIENCE_SECONDS and shape not in no_room:
                self._placed_at[id] = now
                choice = self._choose(actor)
                if choice and choice[0].room_for(choice[2]):
                    self._control.send(life.node, c.StopActor(id, only_if_waiting=True))
                no_room.add(shape)

    def node_died(self, node: int, reason: str) -> None:
        # One actor's end may end others, through a placement group that it made.
        for actor in filter(None, map(self.living.get, list(self.living))):
            spec = actor.spec
            if node_of(spec.owner) == node and not spec.detached:
                self._end(actor, f"ended with its creator, which {reason}", graceful=True)
            elif node_of(spec.owner) == node and not actor.life.ready:
                self._end(actor, f"never got its arguments from its creator, which {reason}")
        for actor in filter(None, map(self.living.get, sorted(self._members.books[node].actors))):
            id, life = actor.spec.id, actor.life
            exited = c.ActorExited(id, life.incarnation, reason, True, False, not life.started)
            self._on_exited(node, exited)

    def owner_died(self, process: int) -> None:
        self._end_all(self._by_owner.get(process, ()), "ended with the process that created it")

    def job_ended(self, job: int) -> None:
        doomed = [id for id in self._by_job.get(job, ()) if not self.living[id].spec.outlives_job]
        self._end_all(doomed, "ended with its job")
        self._told_infeasible = {told for told in self._told_infeasible if told[0] != job}

    def group_removed(self, group: str) -> None:
        for id in sorted(self._by_group.get(group, ())):
            if actor := self.living.get(id):
                self._end(actor, "was killed, since its placement group was removed")

    def reconcile(self, node: int, hosted: dict[int, int]) -> None:
        for id, incarnation in hosted.items():
            actor = self.living.get(id)
            if not actor or (actor.life.node, actor.life.incarnation) != (node, incarnation):
                self._control.send(node, c.StopActor(id))
        for id in sorted(self._members.books[node].actors):
            if hosted.get(id) != self.living[id].life.incarnation:
                self._start(self.living[id])
            if self.living[id].life.doomed:
                self._control.send(node, c.StopActor(id))

    def _restore(self) -> None:
        specs = {spec.id: spec for spec in self._control.restore("actor", ActorSpec)}
        for life in self._control.restore("life", Life):
            actor = self._add(specs[life.id], life)
            state = FINISHED if life.constructed else RUNNING if life.started else QUEUED
            self._control.tasks.actor_created(actor.spec)
            if life.ready:
                self._control.tasks.actor_changed(actor.spec, life, state)
            if life.node:
                self._occupy(actor)
            elif life.ready:
                self._wait(actor)

    def _add(self, spec: ActorSpec, life: Life) -> Actor:
        actor = self.living[spec.id] = Actor(spec, life)
        self._by_job[spec.job.id].add(spec.id)
        if spec.name:
            self.names.setdefault((spec.namespace, spec.name), actor)
        if not spec.detached:
            self._by_owner[spec.owner].add(spec.id)
        if spec.shape.group:
            self._by_group[spec.shape.group].add(spec.id)
        return actor

    def _on_create(self, node: int, message: c.CreateActor) -> None:
        control, spec = self._control, message.spec
        if spec.id not in self.living and spec.id not in self._epitaphs:
            actor = self._add(spec, Life(spec.id, created=control.wall_clock()))
            actor.watchers.add(node)
            control.save(f"actor/{spec.id}", spec)
            self._save(actor)
            control.tasks.actor_created(spec)
            if spec.name and self.names[spec.namespace, spec.name] is not actor:
                self._end(actor, "was never created: its name was taken")
            elif spec.job.id not in control.jobs.running and not spec.outlives_job:
                self._end(actor, "ended with its job")
            elif not spec.dependencies:
                self._on_ready(node, c.ActorReady(spec.id))
        if spec.name:
            holder = self.names.get((spec.namespace, spec.name))
            found = holder.spec if holder else spec
            control.send(node, c.ActorFound(message.request, found.id, found.interface))

    def _on_ready(self, _: int, message: c.ActorReady) -> None:
        if (actor := self.living.get(message.actor)) and not actor.life.ready:
            actor.life.ready = True
            self._save(actor)
            self._wait(actor)

    def _on_get(self, reader: int, request: GetActors) -> None:
        summaries = [*map(Actor.summary, self.living.values()), *reversed(self._dead)]
        self._control.send(reader, ActorSummaries(request.request, summaries))

    def _on_find(self, node: int, message: c.FindActor) -> None:
        actor = self.names.get((message.namespace, message.name))
        found = (actor.spec.id, actor.spec.interface) if actor else (0, b"")
        self._control.send(node, c.ActorFound(message.request, *found))

    def _on_kill(self, node: int, message: c.KillActor) -> None:
        if (actor := self.living.get(message.actor)) and actor.life.killed_by != message.request:
            if message.no_restart or not self._may_restart(actor):
                self._end(actor, "was killed by `kill`")
            elif actor.life.node:
                actor.life.doomed, actor.life.killed_by = True, message.request
                self._save(actor)
                self._control.send(actor.life.node, c.StopActor(actor.spec.id))
        self._control.send(node, Answer(message.request))

    def _on_watch(self, node: int, message: c.WatchActor) -> None:
        if actor := self.living.get(message.actor):
            actor.watchers.add(node)
            self._control.send(node, self._state(actor))
        else:
            unknown = failure(ActorDiedError(error_msg="The actor has been dead for some time."))
            error = self._epitaphs.get(message.actor, unknown)
            self._control.send(node, c.ActorState(message.actor, 0, 0, error, dead=True))

    def _current(self, node: int, id: int, incarnation: int) -> Actor | None:
        """Return the actor, unless the news is of an incarnation that is over."""
        actor = self.living.get(id)
        is_current = actor and (actor.life.node, actor.life.incarnation) == (node, incarnation)
        return actor if is_current else None

    def _on_started(self, node: int, message: c.ActorStarted) -> None:
        if actor := self._current(node, message.actor, message.incarnation):
            actor.life.started, actor.life.pid = True, message.pid
            actor.life.constructed |= message.constructed
            self._placed_at.pop(message.actor, None)
            self._changed(actor, FINISHED if actor.life.constructed else RUNNING)

    def _on_exited(self, node: int, message: c.ActorExited) -> None:
        if (actor := self._current(node, message.actor, message.incarnation)) is None:
            return
        life, spec = actor.life, actor.spec
        if message.error:
            self._bury(actor, message.error)
            return
        if not message.may_restart or not (message.never_started or self._may_restart(actor)):
            self._bury(actor, self._death(actor, message.reason, message.init_failed))
            return
        self._vacate(actor)
        life.restarts += not message.never_started
        life.incarnation += 1
        text = f"The actor {spec.class_name} {message.reason}. It is being restarted."
        life.error = failure(ActorUnavailableError(self._hex(actor), text))
        self._changed(actor, QUEUED)
        self._wait(actor)

    def _on_unreferenced(self, _: int, message: c.ActorUnreferenced) -> None:
        self._end_all([message.actor], "ended, since no handle to it was left")

    def _end_all(self, ids: Iterable[int], reason: str) -> None:
        for id in sorted(ids):
            if actor := self.living.get(id):
                self._end(actor, reason, graceful=True)

    @staticmethod
    def _may_restart(actor: Actor) -> bool:
        return actor.spec.max_restarts < 0 or actor.life.restarts < actor.spec.max_restarts

    def _wait(self, actor: Actor) -> None:
        self._waiting[actor.spec.shape][actor.spec.id] = actor
        self._members.room_changed = True

    def _stop_waiting(self, actor: Actor) -> None:
        if actors := self._waiting.get(actor.spec.shape):
            actors.pop(actor.spec.id, None)
            if not actors:
                del self._waiting[actor.spec.shape]

    def _choose(self, actor: Actor) -> tuple[Books, int, Amounts] | None:
        shape = actor.spec.shape
        candidates = self._members.unfilled(shape)
        order: Iterable[Books] = self._members.in_turn(candidates)
        home = self._members.usable.get(home_of(actor.spec.id))
        if home and shape.resources and not shape.spread and not shape.selectors:
            order = chain([home], order)
        best = second_best = None
        full = set()
        for books in order:
            ways = [way for way in books.ways(shape).items() if books.could_take(way[1])]
            if not ways:
                full.add(books)
            for bundle, amounts in ways:
                # One that needs nothing is still kept off nodes that are meant to run nothing.
                if books.room_for(amounts) and (amounts or "CPU" in books.total):
                    best = best or (books, bundle, amounts)
                second_best = second_best or (books, bundle, amounts)
            if best:
                break
        # Or every actor would go through all the full nodes again.
        if 4 * len(full) > len(candidates):
            candidates[:] = [books for books in candidates if books not in full]
        return best or second_best

    def _place(self, actor: Actor) -> bool:
        """Give a waiting actor a node, or fail it. Say whether it has stopped waiting."""
        control, spec, life = self._control, actor.spec, actor.life
        if choice := self._choose(actor):
            self._stop_waiting(actor)
            life.node, life.bundle, life.held = choice[0].number, choice[1], choice[2]
            self._occupy(actor)
            self._save(actor)
            self._start(actor)
            return True
        told = (spec.job.id, spec.shape)
        if told not in self._told_infeasible and not self._members.feasible(spec.shape):
            what = f"the actor {spec.class_name}"
            problem, error = control.explain_unplaceable(what, spec.shape, is_actor=True)
            if error:
                self._bury(actor, error)
                return True
            if problem:
                self._told_infeasible.add(told)
                control.send(node_of(spec.job.driver), c.Notice(spec.job.id, problem))
        return False

    def _start(self, actor: Actor) -> None:
        life = actor.life
        self._members.announce_promptly()
        order = c.StartActor(actor.spec, life.incarnation, life.restarts, life.bundle)
        self._control.send(life.node, order)

    def _occupy(self, actor: Actor) -> None:
        life, books = actor.life, self._members.books[actor.life.node]
        books.commit(life.held)
        books.actors.add(life.id)
        actor.watchers.add(life.node)
        if not life.started:
            self._placed_at[life.id] = self._control.now

    def _vacate(self, actor: Actor) -> None:
        life, books = actor.life, self._members.books[actor.life.node]
        books.commit(life.held, -1)
        books.actors.remove(life.id)
        books.active_at = self._control.now
        self._placed_at.pop(life.id, None)
        if life.held:
            self._members.room_freed()
        life.node, life.held, life.started, life.constructed = 0, (), False, False
        life.doomed = False

    def _end(self, actor: Actor, reason: str, graceful: bool = False) -> None:
        if actor.life.node:
            self._control.send(actor.life.node, c.StopActor(actor.spec.id, graceful))
        self._bury(actor, self._death(actor, reason))

    def _death(self, actor: Actor, reason: str, init_failed: bool = False) -> Packed:
        text = f"The actor {actor.spec.class_name} {reason}"
        return failure(ActorDiedError(self._hex(actor), text, init_failed))

    def _bury(self, actor: Actor, error: Packed) -> None:
        control, spec = self._control, actor.spec
        control.tasks.actor_changed(spec, actor.life, FAILED, error.error or "")
        summary = actor.summary()
        summary.state, summary.error = "DEAD", error.error or ""
        summary.ended = control.wall_clock()
        self._dead.append(summary)
        if actor.life.node:
            self._vacate(actor)
        self._stop_waiting(actor)
        del self.living[spec.id]
        if self.names.get((spec.namespace, spec.name)) is actor:
            del self.names[spec.namespace, spec.name]
        _discard(self._by_owner, spec.owner, spec.id)
        _discard(self._by_job, spec.job.id, spec.id)
        _discard(self._by_group, spec.shape.group, spec.id)
        control.save(f"actor/{spec.id}", None)
        control.save(f"life/{spec.id}", None)
        self._epitaphs[spec.id] = error
        control.save(f"epitaph/{spec.id}", (spec.id, error))
        if len(self._epitaphs) > _EPITAPHS_KEPT:
            control.save(f"epitaph/{self._epitaphs.popitem(last=False)[0]}", None)
        for node in actor.watchers:
            control.send(node, c.ActorState(spec.id, actor.life.incarnation, 0, error, dead=True))
        control.groups.actor_ended(spec.id)
        if spec.job.id not in control.jobs.running and not self.outlive(spec.job.id):
            control.tasks.job_ended(spec.job.id)

    def _save(self, actor: Actor) -> None:
        self._control.save(f"life/{actor.life.id}", actor.life)

    def _changed(self, actor: Actor, creation_state: int) -> None:
        self._save(actor)
        self._control.tasks.actor_changed(actor.spec, actor.life, creation_state)
        state = self._state(actor)
        for node in actor.watchers:
            self._control.send(node, state)

    @staticmethod
    def _state(actor: Actor) -> c.ActorState:
        life = actor.life
        spent = life.constructed and not actor.spec.max_restarts
        node = life.node if life.started else 0
        return c.ActorState(life.id, life.incarnation, node, life.error, recipe_spent=spent)

    def _hex(self, actor: Actor) -> str:
        return ActorID.of(actor.spec.id, self._control.session).hex()


def _discard(index: dict[K, set[int]], key: K, id: int) -> None:
    if ids := index.get(key):
        ids.discard(id)
        if not ids:
            del index[key]
