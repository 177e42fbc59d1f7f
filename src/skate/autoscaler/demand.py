"""Turns waiting tasks, actors and placement groups into nodes taken from a supply."""

import heapq
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Final

from skate.autoscaler.backlog import Backlog, Need, accepts
from skate.autoscaler.rounding import with_memory_rounded
from skate.autoscaler.supply import Room, Supply, fill_rooms
from skate.wire.control_messages import Load
from skate.wire.records import RESOURCE_PARTS, Amounts, Group, NodeInfo, Pairs, Shape
from skate.wire.shapes import NODE_ID_LABEL, fits, selects

_MOST_EXPLAINED: Final = 20
_IN_GROUPS: Final = " in placement groups"


class Demand:
    """`nodes` are the living nodes, of which `fixed` are not the autoscaler's."""

    def __init__(self, supply: Supply, nodes: Sequence[NodeInfo], fixed: Sequence[NodeInfo]):
        # What will not get room, and the types that it waits for; none if no type would do.
        self.unmet: list[tuple[str, tuple[str, ...]]] = []
        # What only a GPU node could be launched for, and can do without one.
        self.denied_gpus: list[str] = []
        self._supply = supply
        self._templates = list(supply.templates.values())
        self._nodes = nodes
        self._fixed = fixed
        self._by_id = {node.id: node for node in nodes}

    def meet_request(self, shapes: Iterable[tuple[Shape, int]], rooms: Iterable[Room]) -> None:
        """Find room for `request_resources`, in `rooms` that are whole nodes."""
        backlog = Backlog(
            (self._need(shape.resources, self._selector(shape)), count) for shape, count in shapes
        )
        self._meet(backlog, rooms, " in request_resources")

    def meet_load(self, load: Load, rooms: list[Room]) -> None:
        needs = list(self._of_groups(load.pending_groups, rooms))
        sizes = [each.resources.get("memory", 0) for each in self._templates]
        sizes += [node.resources.get("memory", 0) for node in self._fixed]
        for is_feasible, shapes in ((True, load.waiting), (False, load.infeasible)):
            for shape, count in with_memory_rounded(shapes, sizes):
                if shape.group or not count:
                    continue  # Its bundle is what needs the room.
                need = self._need(shape.resources, self._selector(shape))
                if self._can_wait(need):
                    self._deny_gpus(need, count)
                elif need.types:
                    needs.append((need, count))
                elif not is_feasible:
                    self._explain(need, count)
        self._meet(Backlog(needs), rooms)

    def _meet(self, backlog: Backlog, rooms: Iterable[Room], origin: str = "") -> None:
        fill_rooms(rooms, backlog)
        self._supply.cover(backlog)
        for need, count in backlog:
            if len(self.unmet) >= _MOST_EXPLAINED:
                break
            self._explain(need._replace(origin=origin or need.origin), count)

    def _need(self, amounts: Amounts, selector: Pairs, origin: str = "") -> Need:
        holders = [each for each in self._templates if each.holds(amounts, selector)]
        if gpus := dict(amounts).get("GPU"):
            amounts = tuple((k, _gpus_spoiled(gpus) if k == "GPU" else n) for k, n in amounts)
        else:
            holders = [each for each in holders if not each.has_gpus] or holders
        return Need(amounts, selector, tuple([each.name for each in holders]), origin)

    def _can_wait(self, need: Need) -> bool:
        """Say if this would take a GPU node, asks for no GPU, and has a place on the head."""
        return (
            bool(need.types)
            and self._supply.templates[need.types[0]].has_gpus
            and "GPU" not in dict(need.amounts)
            and _any_holds(self._fixed, need.amounts, need.selector)
        )

    def _selector(self, shape: Shape) -> Pairs:
        """Return the first of a shape's selectors that a node satisfies, or soon could."""
        supply = self._supply
        for selector in shape.selectors[:-1]:
            named = dict(selector).get(NODE_ID_LABEL, "")
            if named.isalnum():
                nodes: Sequence[NodeInfo] = [self._by_id[named]] if named in self._by_id else []
            else:
                nodes = self._nodes
            if any(
                (supply.spare[each.name] or supply.can_order(each.name))
                and each.holds(shape.resources, selector)
                for each in self._templates
            ) or _any_holds(nodes, shape.resources, selector):
                return selector
        return shape.selectors[-1] if shape.selectors else ()

    def _of_groups(self, groups: Iterable[Group], rooms: list[Room]) -> Iterable[tuple[Need, int]]:
        """Give strictly spread groups their nodes, and yield the other groups' bundles.

        A group is of use only whole, so nothing is launched for one that cannot be completed.
        """
        alike: dict[tuple[object, ...], list[Group]] = {}
        for group in groups:
            spec = group.spec
            key = (spec.strategy, *spec.bundles, *spec.selectors, *group.nodes.items())
            alike.setdefault(key, []).append(group)
        for [group, *others] in alike.values():
            bundles = self._bundles(group, as_one=group.spec.strategy == "STRICT_PACK")
            copies = 1 + len(others)
            if bundles.total() == 1 and not group.nodes:
                [need] = bundles
                if self._can_wait(need):
                    self._deny_gpus(need, copies)
                    continue
            elif group.spec.strategy == "STRICT_SPREAD":
                starts: Counter[Need] = Counter()
                while copies and self._spread(bundles, {*group.nodes.values()}, rooms, starts):
                    copies -= 1
                if copies:
                    self._explain_group(group, bundles)
                continue
            elif not self._could_hold(bundles):
                # Unlike fractions of a GPU may fit together where each alone is rounded up.
                together = self._bundles(group, as_one=True)
                if not self._could_hold(together):
                    self._explain_group(group, bundles)
                    continue
                bundles = together
            yield from ((need, count * copies) for need, count in bundles.items())

    def _bundles(self, group: Group, as_one: bool) -> Counter[Need]:
        spec = group.spec
        missing = Counter(
            bundle
            for index, bundle in enumerate(zip(spec.bundles, spec.selectors, strict=True))
            if index not in group.nodes
        )
        if as_one:
            selector = tuple(sorted({pair for _, pairs in missing for pair in pairs}))
            missing = Counter([(_sum([amounts for amounts, _ in missing.elements()]), selector)])
        needs: Counter[Need] = Counter()
        for (amounts, selector), count in missing.items():
            needs[self._need(amounts, selector, _IN_GROUPS)] += count
        return needs

    def _could_hold(self, bundles: Counter[Need]) -> bool:
        """Say whether bundles would fit on the largest cluster, if nothing else ran there."""
        backlog = Backlog(bundles.items())
        fill_rooms((Room(node.resources, node.labels) for node in self._nodes), backlog)
        self._supply.trial().cover(backlog)
        return not backlog.count

    def _spread(
        self, bundles: Counter[Need], taken: set[int], rooms: list[Room], starts: Counter[Need]
    ) -> bool:
        """Give each bundle a node of its own, or none any. No room before `starts` has space."""
        chosen: dict[Room, Need] = {}
        homeless: list[Need] = []
        for need in sorted(bundles, key=lambda n: (len(n.types), [-a for _, a in n.amounts], n)):
            count = bundles[need]
            for index in range(starts[need], len(rooms)):
                room = rooms[index]
                if not (fits(need.amounts, room.left) and accepts(need.selector, room.labels)):
                    starts[need] += index == starts[need]
                elif room not in chosen and room.number not in taken:
                    chosen[room] = need
                    if not (count := count - 1):
                        break
            homeless += [need] * count
        trial = self._supply.trial()
        if not all(trial.take(Backlog([(need, 1)])) for need in homeless):
            return False
        rooms += filter(None, [self._supply.take(Backlog([(need, 1)])) for need in homeless])
        for room, need in chosen.items():
            fill_rooms([room], Backlog([(need, 1)]))
        return True

    def _deny_gpus(self, need: Need, count: int) -> None:
        if len(self.denied_gpus) < _MOST_EXPLAINED:
            self.denied_gpus.append(need.describe(count))

    def _explain(self, need: Need, count: int) -> None:
        if len(self.unmet) < _MOST_EXPLAINED:
            self.unmet.append((need.describe(count), need.types))

    def _explain_group(self, group: Group, bundles: Counter[Need]) -> None:
        if len(self.unmet) < _MOST_EXPLAINED:
            spec = group.spec
            types = sorted({name for need in bundles for name in need.types})
            if not all(n.types or _any_holds(self._nodes, n.amounts, n.selector) for n in bundles):
                types = []
            what = f"the {spec.strategy} placement group {spec.name or spec.id}"
            self.unmet.append((f"{what} of {len(spec.bundles)} bundles", tuple(types)))


def _any_holds(nodes: Iterable[NodeInfo], amounts: Amounts, selector: Pairs) -> bool:
    return any(fits(amounts, node.resources) and selects(selector, node) for node in nodes)


def _gpus_spoiled(amount: int) -> int:
    """No fraction spans two devices, so 0.6 of a GPU uses up a whole one, and 0.4 a half."""
    return amount if amount >= RESOURCE_PARTS else RESOURCE_PARTS // (RESOURCE_PARTS // amount)


def _sum(bundles: Iterable[Amounts]) -> Amounts:
    """Return what bundles take from one node, with their fractions of GPUs packed on devices."""
    total: Counter[str] = Counter()
    devices: list[int] = []
    for amounts in sorted(map(dict, bundles), key=lambda amounts: -amounts.get("GPU", 0)):
        if 0 < amounts.get("GPU", 0) < RESOURCE_PARTS:
            share = amounts.pop("GPU")
            if not devices or devices[0] + share > RESOURCE_PARTS:
                heapq.heappush(devices, share)
            else:
                heapq.heapreplace(devices, devices[0] + share)
        total.update(amounts)
    if devices:
        is_fraction = len(devices) == 1 and not total["GPU"]
        total["GPU"] += devices[0] if is_fraction else len(devices) * RESOURCE_PARTS
    return tuple(sorted(total.items()))
