"""Takes nodes' messages and the passing of time, and says what to store and what to send.

It has no sockets, clock or disk: the caller hands in events, then calls `finish_turn`, stores the
changes, and only then sends the messages. So no node ever acts on what a crash could take back.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Final, TypeVar

import msgspec

from skate.control.actors import ActorTable
from skate.control.demand import Demand
from skate.control.draining import Draining
from skate.control.groups import GroupTable
from skate.control.jobs import JobTable
from skate.control.kv import KeyValues
from skate.control.members import Membership
from skate.control.searches import Searches
from skate.control.stuck import StuckWork
from skate.control.surveys import Surveys
from skate.control.tasks import TaskTable
from skate.exceptions import (
    ActorPlacementGroupRemoved,
    ActorUnschedulableError,
    TaskPlacementGroupRemoved,
    TaskUnschedulableError,
)
from skate.wire.control_messages import Inventory, OwnerDied
from skate.wire.messages import Message
from skate.wire.packets import Packed, encode, failure
from skate.wire.records import Shape
from skate.wire.shapes import describe_needs, describe_nodes
from skate.wire.state_messages import GetSession, Session

T = TypeVar("T")

TICK_SECONDS: Final = 0.1


class Control:
    def __init__(
        self,
        stored: Mapping[str, bytes] | None,
        node_timeout: float = 10.0,
        wall_clock: Callable[[], float] = float,
    ) -> None:
        # For the times that people are shown. No decision reads it.
        self.wall_clock = wall_clock
        # Seconds for which control has been running and able to listen.
        self.now = 0.0
        self.handlers: dict[type[Message], Callable[[int, Any], None]] = {
            Inventory: self._on_inventory,
            OwnerDied: self._on_owner_died,
            GetSession: lambda reader, ask: self.send(reader, Session(ask.request, self.session)),
        }
        self._stored = stored or {}
        self._durable = stored is not None
        self._changes: dict[str, object] = {}
        self._outgoing: list[tuple[int, Message]] = []
        # Part of every id that users see, so that no two clusters give out the same one.
        self.session = next(self.restore("session", bytes), b"") or os.urandom(20)
        self.save("session", self.session)
        self.members = Membership(self, node_timeout)
        self.searches = Searches(self)
        self.tasks = TaskTable(self)
        self.jobs = JobTable(self)
        self.groups = GroupTable(self)
        self.actors = ActorTable(self)
        self.demand = Demand(self)
        self.kv = KeyValues(self)
        self.draining = Draining(self)
        self._surveys = Surveys(self)
        self._stuck = StuckWork(self)
        self._stored = {}

    def handle(self, node: int, message: Message) -> None:
        """Take a message from a node, or from a reader, whose number is negative."""
        if node < 0 or self.members.hear(node):
            self.handlers[type(message)](node, message)

    def tick(self, seconds: float) -> None:
        self.now += seconds
        self.members.tick()
        self.groups.tick()
        self.actors.tick()
        self.demand.tick()
        self.tasks.tick()
        self._stuck.tick()
        self._surveys.tick()

    def finish_turn(self) -> tuple[dict[str, bytes | None], list[tuple[int, Message]]]:
        """Return the changes to store, and the messages to send afterwards."""
        while self.members.room_changed:
            self.members.room_changed = False
            self.groups.place_pending()
            self.actors.place_waiting()
        self.tasks.answer_polls()
        changes, self._changes = self._changes, {}
        outgoing, self._outgoing = self._outgoing, []
        return {key: None if v is None else encode(v) for key, v in changes.items()}, outgoing

    def send(self, node: int, message: Message) -> None:
        if node < 0 or self.members.is_connected(node):
            self._outgoing.append((node, message))

    def broadcast(self, message: Message) -> None:
        self._outgoing += [(node, message) for node in self.members.connected]

    def save(self, key: str, record: object) -> None:
        """Store a record as it is at the end of this turn; None deletes it."""
        if self._durable:
            self._changes[key] = record

    def restore(self, table: str, kind: type[T]) -> Iterator[T]:
        for key, value in self._stored.items():
            if key.partition("/")[0] == table:
                yield msgspec.msgpack.decode(value, type=kind)

    def explain_unplaceable(
        self, what: str, shape: Shape, is_actor: bool
    ) -> tuple[str, Packed | None]:
        """Say why no node can hold a shape: as a notice, or as an error if waiting cannot help."""
        if shape.group:
            if self.groups.exists(shape.group):
                return "", None
            removed = ActorPlacementGroupRemoved if is_actor else TaskPlacementGroupRemoved
            return "", failure(removed(f"The placement group of {what} has been removed."))
        if shape.must_exist:
            kind = ActorUnschedulableError if is_actor else TaskUnschedulableError
            return "", failure(kind(self.describe_unplaceable(what, shape)))
        # A node may be there in a moment. If it is not, `StuckWork` says so.
        if self.kv.has_autoscaler():
            return "", None
        return f"{self.describe_unplaceable(what, shape)} It will wait.", None

    def describe_unplaceable(self, what: str, shape: Shape) -> str:
        infos = [books.info for books in self.members.books.values() if not books.info.death]
        needs = describe_needs(shape.resources, shape.selectors)
        nodes = describe_nodes(infos, bool(shape.selectors))
        return f"No node can run {what}. It needs {needs}. {nodes}"

    def node_died(self, node: int, name: str, reason: str) -> None:
        self.searches.node_died(node)
        self.tasks.node_died(node, name)
        self.jobs.node_died(node)
        self.groups.node_died(node)
        self.actors.node_died(node, f"was on the node {name}, which {reason}")
        self.demand.forget(node)
        self.draining.give_up(node, reason)

    def job_ended(self, job: int) -> None:
        self.tasks.job_ended(job)
        self.actors.job_ended(job)
        self.groups.job_ended(job)
        self.kv.drop_unused_packages()

    def _on_inventory(self, node: int, inventory: Inventory) -> None:
        """Send again whatever the node missed while it was away."""
        self.jobs.reconcile(node, inventory.jobs)
        self.groups.reconcile(node, inventory.bundles)
        self.actors.reconcile(node, inventory.actors)
        self.searches.reconcile(node)
        self.draining.give_up(node, "lost its connection")
        self.members.make_usable(node)

    def _on_owner_died(self, _: int, message: OwnerDied) -> None:
        self.tasks.owner_died(message.process)
        if not message.retired:
            self.actors.owner_died(message.process)
