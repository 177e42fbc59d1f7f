"""Says why a request for resources waits: what is missing, and who holds it."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Final

from skate.control import packing
from skate.control.books import Books
from skate.jobs.records import supervised_by
from skate.state import listings, tasks
from skate.state.reader import Reader
from skate.wire import control_messages as c
from skate.wire import state_messages as s
from skate.wire.ids import ActorID
from skate.wire.records import Amounts, Shape
from skate.wire.shapes import (
    describe_amounts,
    describe_needs,
    describe_nodes,
    fits,
    is_kind,
    selects,
    ways_to_run,
)

_HOLDERS_SHOWN: Final = 8


class Snapshot:
    """What the cluster has and who holds it, as of about one moment."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.load = reader.load()
        self.nodes = [node for node in self.load.nodes if not node.info.death]
        self.actors = {a.id: a for a in reader.ask(s.ActorSummaries, s.GetActors).actors}
        self.groups = {group.spec.id: group for group in reader.ask(c.Groups, c.FindGroups).groups}
        self._tasks: list[tuple[int, str, Amounts]] | None = None

    def shortage(self, shape: Shape) -> str:
        needs = f"It needs {describe_needs(shape.resources, shape.selectors)}"
        bundles: dict[int, list[int]] = {}
        if group := self.groups.get(shape.group):
            needs += f" in the placement group {group.spec.name or shape.group}"
            if group.state != "CREATED":
                return f"{needs}, which is {group.state}. {self.group_shortage(shape.group)}"
            for index, node in group.nodes.items():
                bundles.setdefault(node, []).append(index)
        ways = [
            (node, amounts)
            for node in self.nodes
            if not shape.selectors or any(selects(each, node.info) for each in shape.selectors)
            for amounts in ways_to_run(
                shape, node.total, {shape.group: bundles.get(node.info.number, ())}
            ).values()
        ]
        if not ways:
            infos = (node.info for node in self.nodes)
            return f"{needs}, which no node has. {describe_nodes(infos, bool(shape.selectors))}"
        if any(fits(amounts, node.free) for node, amounts in ways):
            return f"{needs}, and there is room: its worker or its environment is being set up."
        return f"{needs}. {self._held_by(ways)}"

    def group_shortage(self, id: str) -> str:
        group = self.groups[id]
        spec = group.spec
        missing = [index for index in range(len(spec.bundles)) if index not in group.nodes]
        requests = Counter((spec.bundles[index], spec.selectors[index]) for index in missing)
        wanted = "; ".join(f"{n} x {describe_needs(a, [by])}" for (a, by), n in requests.items())
        needs = f"It needs, all at once and by {spec.strategy}: {wanted}."
        empty = [Books(node.info, 0) for node in self.nodes]
        if not packing.plan(spec, group.nodes, empty, packing.when_empty):
            nodes = describe_nodes((node.info for node in self.nodes), any(spec.selectors))
            return f"{needs} That would not fit even if nothing else ran. {nodes}"
        ways = [
            (node, amounts)
            for amounts, selector in requests
            for node in self.nodes
            if selects(selector, node.info) and fits(amounts, node.total)
        ]
        return f"{needs} {self._held_by(ways, in_full=True)}"

    def _held_by(self, ways: list[tuple[c.NodeLoad, Amounts]], in_full: bool = False) -> str:
        short = {
            (node.info.number, name)
            for node, amounts in ways
            for name, amount in amounts
            if in_full or node.free.get(name, 0) < amount
        }
        holders: Counter[str] = Counter()
        for node, who, held in self._holders():
            if scarce := [item for item in held if (node, item[0]) in short]:
                plain = [(name.partition("_group_")[0], amount) for name, amount in scarce]
                holders[f"{who}, holding {describe_amounts(plain)}"] += 1
        lines = [f"\n  {n} x {holder}" for holder, n in holders.most_common(_HOLDERS_SHOWN)]
        if len(holders) > _HOLDERS_SHOWN:
            lines.append(f"\n  and {len(holders) - _HOLDERS_SHOWN} others")
        return "That is held by:" + "".join(lines) if lines else "Short tasks keep taking that."

    def _holders(self) -> Iterator[tuple[int, str, Amounts]]:
        spell = self.reader.speller(ActorID)
        for actor in self.actors.values():
            if actor.node and actor.state != "DEAD":
                name = repr(actor.name) if actor.name else spell(actor.id)
                job = supervised_by(actor.namespace, actor.name)
                who = f"job {job}" if job else f"actor {actor.class_name} {name}"
                yield actor.node, who, actor.held
        for group in self.groups.values():
            who = f"bundle of the placement group {group.spec.name or group.spec.id}"
            for index, node in group.nodes.items():
                yield node, who, group.spec.bundles[index]
        if self._tasks is None:
            self._tasks = list(self._running())
        yield from self._tasks

    def _running(self) -> Iterable[tuple[int, str, Amounts]]:
        rows = tasks.search(self.reader, {"state": "RUNNING"}, tasks.ALL)
        names = {(row.node_id, row.worker_pid): f"task {row.name}" for row in rows}
        found = listings.responses(self.reader, list[s.Process], s.Question("processes"), [])
        for node, processes in found:
            for process in processes:
                who, held = names.get((node.id, process.pid), "task"), process.amounts
                if process.lending:
                    who += ", itself waiting for results"
                    held = tuple(item for item in held if not is_kind(item[0], "CPU"))
                yield node.number, who, held
