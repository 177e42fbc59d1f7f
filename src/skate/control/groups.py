"""The table of placement groups.

A group's bundles are entered in the books all at once, then reserved on their nodes. If any node's
tasks do not make way in time, all are given back and the group waits for another try.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Final

from skate.control import packing
from skate.control.books import Books
from skate.wire import control_messages as c
from skate.wire.packets import node_of
from skate.wire.records import Group
from skate.wire.shapes import describe_needs, describe_nodes

if TYPE_CHECKING:
    from skate.control.control import Control

_REMOVED_KEPT: Final = 10_000
# After a failed try, the next comes when tasks seem to have left room, or else after this long.
_RETRY_SECONDS: Final = 2.0


class _Attempt:
    def __init__(self, number: int, plan: dict[int, int]) -> None:
        self.number = number
        self.plan = plan
        self.unconfirmed = set(plan.values())


class GroupTable:
    def __init__(self, control: "Control") -> None:
        self.living: dict[str, Group] = {}
        self._control = control
        self._members = control.members
        # Stored, or a creation that is sent again would bring one back.
        self._removed = OrderedDict((g.spec.id, g) for g in control.restore("removed", Group))
        self._names: dict[tuple[str, str], Group] = {}
        self._by_actor: defaultdict[int, list[str]] = defaultdict(list)
        # Groups that lack bundles and have no attempt under way, and when each may next insist.
        self._pending: dict[str, float] = {}
        self._attempts: dict[str, _Attempt] = {}
        self._attempts_made = next(control.restore("group-attempts", int), 0)
        self._awaiting: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)
        self._told_infeasible: set[str] = set()
        control.handlers |= {
            c.CreateGroup: self._on_create,
            c.RemoveGroup: self._on_remove,
            c.AwaitGroup: self._on_await,
            c.FindGroups: self._on_find,
            c.Reserved: self._on_reserved,
        }
        for group in control.restore("group", Group):
            self._add(group)
            for index, node in group.nodes.items():
                self._members.books[node].commit(group.spec.bundles[index])
                self._members.books[node].add_bundle(
                    group.spec.id, index, group.spec.bundles[index]
                )

    def exists(self, id: str) -> bool:
        return id in self.living

    def unplaced(self) -> list[Group]:
        return [self.living[id] for id in (*self._attempts, *self._pending)]

    def tick(self) -> None:
        self._members.room_changed |= any(self._pending.values())

    def place_pending(self) -> None:
        hopeless = set()
        for id, insist_at in list(self._pending.items()):
            group = self.living[id]
            spec, insist = group.spec, self._control.now >= insist_at
            key = (spec.strategy, *spec.bundles, *spec.selectors, insist, *group.nodes.items())
            if key in hopeless:
                continue
            nodes = list(self._members.in_turn(list(self._members.usable.values())))
            plan = packing.plan(spec, group.nodes, nodes, Books.free)
            if not plan and insist:
                plan = packing.plan(spec, group.nodes, nodes, lambda b, name: b.uncommitted[name])
                self._pending[id] = 0
            if plan:
                self._try(group, plan)
            else:
                hopeless.add(key)
                self._tell_if_infeasible(group)

    def node_died(self, node: int) -> None:
        for id, attempt in list(self._attempts.items()):
            if node in attempt.plan.values():
                self._abort(self.living[id], 0)
        for group in self.living.values():
            if lost := [index for index, there in group.nodes.items() if there == node]:
                if group.spec.id in self._attempts:
                    self._abort(group, 0)
                for index in lost:
                    del group.nodes[index]
                group.state = "RESCHEDULING"
                self._pending[group.spec.id] = 0
                self._control.save(f"group/{group.spec.id}", group)

    def job_ended(self, job: int) -> None:
        specs = [group.spec for group in self.living.values()]
        self._remove_all(s.id for s in specs if s.job == job and not (s.detached or s.owner_actor))

    def actor_ended(self, actor: int) -> None:
        self._remove_all(self._by_actor.pop(actor, ()))

    def reconcile(self, node: int, reserved: dict[str, list[int]]) -> None:
        for id, attempt in list(self._attempts.items()):
            if node in attempt.plan.values():
                self._abort(self.living[id], 0)
        ours = self._members.books[node].bundles
        for id, indices in reserved.items():
            if extra := sorted(set(indices) - ours.get(id, set())):
                self._control.send(node, c.Unreserve(id, extra, id not in self.living))

    def _add(self, group: Group) -> None:
        spec = group.spec
        self.living[spec.id] = group
        if spec.name:
            self._names[spec.namespace, spec.name] = group
        if spec.owner_actor and not spec.detached:
            self._by_actor[spec.owner_actor].append(spec.id)
        if group.state != "CREATED":
            self._pending[spec.id] = 0
            self._members.room_changed = True

    def _on_create(self, node: int, request: c.CreateGroup) -> None:
        control, spec = self._control, request.spec
        group = self.living.get(spec.id) or self._removed.get(spec.id)
        group = group or self._names.get((spec.namespace, spec.name))
        if group is None:
            group = Group(spec)
            self._add(group)
            control.save(f"group/{spec.id}", group)
            owners = control.actors.living if spec.owner_actor else control.jobs.running
            if not spec.detached and (spec.owner_actor or spec.job) not in owners:
                self._remove_all([spec.id])
        self._answer(node, request.request, [group])

    def _on_remove(self, node: int, request: c.RemoveGroup) -> None:
        self._remove_all([request.group])
        self._answer(node, request.request, [])

    def _on_await(self, node: int, request: c.AwaitGroup) -> None:
        self._awaiting[request.group].append((node, request.request))
        group = self.living.get(request.group)
        if group is None or group.state == "CREATED":
            self._wake(request.group)

    def _on_find(self, node: int, request: c.FindGroups) -> None:
        found: Iterable[Group | None] = (*self.living.values(), *self._removed.values())
        if request.group:
            found = [self.living.get(request.group) or self._removed.get(request.group)]
        elif request.name:
            found = [self._names.get((request.namespace, request.name))]
        self._answer(node, request.request, [group for group in found if group])

    def _answer(self, node: int, request: int, groups: list[Group]) -> None:
        ids = self._members.node_ids({n for group in groups for n in group.nodes.values()})
        copies = [Group(group.spec, group.state, dict(group.nodes)) for group in groups]
        self._control.send(node, c.Groups(request, copies, ids))

    def _wake(self, id: str) -> None:
        for node, request in self._awaiting.pop(id, ()):
            self._answer(node, request, [self.living[id]] if id in self.living else [])

    def _try(self, group: Group, plan: dict[int, int]) -> None:
        spec = group.spec
        del self._pending[spec.id]
        self._attempts_made += 1
        self._control.save("group-attempts", self._attempts_made)
        self._attempts[spec.id] = _Attempt(self._attempts_made, plan)
        for node, indices in _by_node(plan).items():
            bundles = {index: spec.bundles[index] for index in indices}
            for amounts in bundles.values():
                self._members.books[node].commit(amounts)
            self._control.send(node, c.Reserve(spec.id, self._attempts_made, bundles))

    def _on_reserved(self, node: int, message: c.Reserved) -> None:
        attempt = self._attempts.get(message.group)
        if attempt is None or attempt.number != message.attempt:
            return
        group = self.living[message.group]
        if not message.success:
            self._abort(group, self._control.now + _RETRY_SECONDS)
            return
        attempt.unconfirmed.discard(node)
        if not attempt.unconfirmed:
            del self._attempts[message.group]
            group.nodes.update(attempt.plan)
            group.state = "CREATED"
            for index, there in attempt.plan.items():
                self._members.books[there].add_bundle(
                    message.group, index, group.spec.bundles[index]
                )
            self._members.capacity_changed()
            self._control.save(f"group/{message.group}", group)
            self._wake(message.group)
            self._control.demand.group_changed(message.group)

    def _abort(self, group: Group, insist_at: float) -> None:
        self._give_back(group, self._attempts.pop(group.spec.id).plan)
        self._pending[group.spec.id] = insist_at

    def _give_back(self, group: Group, nodes: dict[int, int]) -> None:
        spec = group.spec
        for node, indices in _by_node(nodes).items():
            books = self._members.books[node]
            books.active_at = self._control.now
            for index in indices:
                books.commit(spec.bundles[index], -1)
                books.remove_bundle(spec.id, index, spec.bundles[index])
            self._control.send(node, c.Unreserve(spec.id, indices, spec.id not in self.living))
        self._members.capacity_changed()

    def _remove_all(self, ids: Iterable[str]) -> None:
        for id in ids:
            if (group := self.living.get(id)) is None:
                continue
            if id in self._attempts:
                self._abort(group, 0)
            del self.living[id]
            self._pending.pop(id, None)
            self._told_infeasible.discard(id)
            self._names.pop((group.spec.namespace, group.spec.name), None)
            self._control.actors.group_removed(id)
            self._give_back(group, group.nodes)
            group.state, group.nodes = "REMOVED", {}
            self._removed[id] = group
            if len(self._removed) > _REMOVED_KEPT:
                self._control.save(f"removed/{self._removed.popitem(last=False)[0]}", None)
            self._control.save(f"removed/{id}", group)
            self._control.save(f"group/{id}", None)
            self._wake(id)
            self._control.demand.group_changed(id)

    def why_infeasible(self, group: Group) -> str:
        spec, nodes = group.spec, [b for b in self._members.books.values() if not b.info.death]
        if packing.plan(spec, group.nodes, nodes, packing.when_empty):
            return ""
        needs = dict.fromkeys(map(describe_needs, spec.bundles, zip(spec.selectors)))
        return (
            f"A {spec.strategy} placement group of {len(spec.bundles)} bundles does not fit on "
            f"the cluster. They need {'; '.join(needs)}. "
            f"{describe_nodes((b.info for b in nodes), any(spec.selectors))}"
        )

    def _tell_if_infeasible(self, group: Group) -> None:
        spec, job = group.spec, self._control.jobs.running.get(group.spec.job)
        if job is None or spec.id in self._told_infeasible or self._control.kv.has_autoscaler():
            return
        if text := self.why_infeasible(group):
            self._told_infeasible.add(spec.id)
            self._control.send(node_of(job.driver), c.Notice(job.id, f"{text} It will wait."))


def _by_node(nodes: dict[int, int]) -> dict[int, list[int]]:
    indices = defaultdict(list)
    for index, node in nodes.items():
        indices[node].append(index)
    return indices
