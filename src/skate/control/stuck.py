"""Tells users, once, of work that waits for what actors and placement groups hold.

Tasks end by themselves, so waiting for those is no cause for a message. Under an autoscaler, work
that fits on no node is told of here too, since it is worth a word only if no node comes soon.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Final

from skate.control import packing
from skate.wire import control_messages as c
from skate.wire.packets import node_of
from skate.wire.records import Amounts, Shape
from skate.wire.shapes import as_floats

if TYPE_CHECKING:
    from skate.control.control import Control

_CHECK_SECONDS: Final = 1.0
_CHECKS_BEFORE_TELLING: Final = 3
_HOLDERS_SHOWN: Final = 8
_OUTLOOK: Final = " The autoscaler adds a node if it can; `skate status` says why if not."


class StuckWork:
    def __init__(self, control: "Control") -> None:
        self._control = control
        self._checked_at = 0.0
        self._checks: dict[tuple[str, int, Hashable], int] = {}

    def tick(self) -> None:
        if self._control.now - self._checked_at < _CHECK_SECONDS:
            return
        self._checked_at, checks = self._control.now, {}
        for key, what, needs in self._blocked():
            checks[key] = self._checks.get(key, 0) + 1
            if checks[key] == _CHECKS_BEFORE_TELLING:
                if needs:
                    what += f" cannot start. What is needed is held by {self._holders(needs)}."
                self._tell(key, what + _OUTLOOK * self._control.kv.has_autoscaler())
        self._checks = checks

    def _tell(self, key: tuple[str, int, Hashable], text: str) -> None:
        kind, number, shape = key
        if kind == "tasks" and isinstance(shape, Shape):
            self._control.send(number, c.Verdict(shape, problem=text))
        elif job := self._control.jobs.running.get(number):
            self._control.send(node_of(job.driver), c.Notice(job.id, text))

    def _blocked(self) -> Iterator[tuple[tuple[str, int, Hashable], str, set[str]]]:
        """Yield what waits and the resources that it lacks; or, with none, a whole message."""
        control, scales = self._control, self._control.kv.has_autoscaler()
        for node, want in control.demand.wants():
            if needs := self._needs_if_blocked(want.shape):
                what = f"{want.count} task(s) that each need {as_floats(want.shape.resources)}"
                yield ("tasks", node, want.shape), what, needs
            elif scales and self._fits_nowhere(want.shape):
                text = control.describe_unplaceable("a task", want.shape)
                yield ("tasks", node, want.shape), text, set()
        for shape, count in control.actors.waiting_counts().items():
            actor = control.actors.first_waiting(shape)
            if scales and self._fits_nowhere(shape):
                text = control.describe_unplaceable(f"the actor {actor.class_name}", shape)
                yield ("actors", actor.job.id, shape), text, set()
            elif needs := self._needs_if_blocked(shape):
                what = f"{count} actor(s), such as {actor.class_name}, that each need "
                yield ("actors", actor.job.id, shape), f"{what}{as_floats(shape.resources)}", needs
        nodes = list(control.members.usable.values())
        # A library marks with `_` the groups that it queues on purpose, behind its own.
        groups = [group for group in control.groups.unplaced() if group.spec.name[:1] != "_"]
        first_of_each_job = {group.spec.job: group for group in reversed(groups)}
        for job, group in first_of_each_job.items():
            spec, placed = group.spec, group.nodes
            feasible = packing.plan(spec, placed, nodes, packing.when_empty)
            if feasible and not packing.plan(spec, placed, nodes, lambda b, n: b.uncommitted[n]):
                bundles = [as_floats(amounts) for amounts in spec.bundles[:_HOLDERS_SHOWN]]
                needs = {name for amounts in spec.bundles for name, _ in amounts}
                yield ("group", job, spec.id), f"A placement group of {bundles}", needs
            elif scales and not feasible and (text := control.groups.why_infeasible(group)):
                yield ("group", job, spec.id), text, set()

    def _fits_nowhere(self, shape: Shape) -> bool:
        return not shape.group and not self._control.members.feasible(shape)

    def _needs_if_blocked(self, shape: Shape) -> set[str]:
        needs: set[str] = set()
        for books in self._control.members.feasible(shape):
            for amounts in books.ways(shape).values():
                if books.could_take(amounts):
                    return set()
                needs.update(name for name, n in amounts if not books.could_take(((name, n),)))
        return needs

    def _holders(self, needs: set[str]) -> str:
        holders: Counter[str] = Counter()

        def count(who: str, held: Amounts, shown: Amounts) -> None:
            if not needs.isdisjoint(dict(held)):
                holders[f"{who} with {as_floats(shown)}"] += 1

        for actor in self._control.actors.living.values():
            spec = actor.spec
            name = f" {spec.name!r}" if spec.name else ""
            count(f"actor {spec.class_name}{name}", actor.life.held, spec.shape.resources)
        for group in self._control.groups.living.values():
            for amounts in map(group.spec.bundles.__getitem__, group.nodes):
                count(
                    f"bundle of the placement group {group.spec.name or group.spec.id}",
                    amounts,
                    amounts,
                )
        shown = [f"{n} x {holder}" for holder, n in holders.most_common(_HOLDERS_SHOWN)]
        return "; ".join(shown) + "; and others" * (len(holders) > _HOLDERS_SHOWN)
