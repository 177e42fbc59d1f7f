"""The nodes that a plan can count on getting, and which type to take for some work.

Nodes that are starting are taken first, and are chosen among by the same score as new ones. So the
plan that follows a launch repeats the choices that led to it, rather than finding other needs.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Final, NamedTuple

from skate.api.options import in_parts
from skate.autoscaler.backlog import Backlog, Pick, accepts
from skate.autoscaler.config import ClusterConfig
from skate.autoscaler.providers.base import MACHINE_LABEL, TYPE_LABEL
from skate.wire.records import Amounts, NodeInfo, Pairs
from skate.wire.shapes import IN_BYTES, NODE_ID_LABEL, fits

_OF_ONE_NODE: Final = (NODE_ID_LABEL, MACHINE_LABEL)
_PLENTY: Final = 1 << 100


class Template(NamedTuple):
    """What a new node of a type would be."""

    name: str
    resources: dict[str, int]
    labels: dict[str, str]
    has_gpus: bool
    priority: int

    def holds(self, amounts: Amounts, selector: Pairs) -> bool:
        return fits(amounts, self.resources) and (not selector or accepts(selector, self.labels))


def templates_of(config: ClusterConfig, nodes: Iterable[NodeInfo]) -> dict[str, Template]:
    """Describe the types that can have workers, from the file and from their latest nodes.

    A node adds what it detects and what its start command gives it. Until a type has had one, it is
    taken to have plenty of CPUs and memory. So work that may fit launches one, to find out.
    """
    latest = {node.labels.get(TYPE_LABEL): node for node in nodes if not node.is_head}
    templates = {}
    for name, spec in sorted(config.available_node_types.items()):
        if node := latest.get(name):
            found = {k: n for k, n in node.resources.items() if not k.startswith("node:")}
            labels = {k: v for k, v in node.labels.items() if k not in _OF_ONE_NODE}
        else:
            labels = {}
            found = dict.fromkeys((*IN_BYTES, "CPU", *([] if spec.resources else ["GPU"])), _PLENTY)
        resources = {k: n for k, n in found.items() if k not in spec.resources}
        resources |= in_parts(spec.resources)
        if config.worker_limit(name):
            has_gpus = 0 < resources.get("GPU", 0) < _PLENTY
            labels |= {**spec.labels, TYPE_LABEL: name}
            templates[name] = Template(name, resources, labels, has_gpus, spec.priority)
    return templates


class Room:
    """What is left of one node, as a plan fills it."""

    __slots__ = ("is_wanted", "labels", "left", "number")

    def __init__(self, left: Mapping[str, int], labels: Mapping[str, str], number: int = 0) -> None:
        self.left = dict(left)
        self.labels = labels
        # Control's, or 0 for a node that has yet to join.
        self.number = number
        self.is_wanted = False


def fill_rooms(rooms: Iterable[Room], backlog: Backlog) -> None:
    for room in rooms:
        if not backlog.count:
            return
        if picks := backlog.pick(room.left, room.labels):
            room.is_wanted = True
            backlog.remove(picks)


class Supply:
    def __init__(
        self,
        templates: Mapping[str, Template],
        starting: Counter[str],
        allowed: Counter[str],
        allowed_in_all: int,
    ) -> None:
        self.templates = templates
        # Starting, or ordered by this plan, and not yet taken.
        self.spare = starting
        # How many more may be ordered.
        self.allowed = allowed
        self.allowed_in_all = allowed_in_all
        # Orders since `take_orders`, and the work that each type's were for.
        self._ordered: Counter[str] = Counter()
        self._work: defaultdict[str, list[tuple[Sequence[Pick], int]]] = defaultdict(list)

    def trial(self) -> "Supply":
        """Return a copy, with no orders, that can be spent without changing this one."""
        return Supply(self.templates, self.spare.copy(), self.allowed.copy(), self.allowed_in_all)

    def can_order(self, node_type: str) -> int:
        return max(0, min(self.allowed[node_type], self.allowed_in_all))

    def order(self, node_type: str, count: int) -> None:
        self.allowed[node_type] -= count
        self.allowed_in_all -= count
        self.spare[node_type] += count

    def cover(self, backlog: Backlog) -> None:
        """Take nodes until the backlog is empty, or no node that can be had would help."""
        while backlog.count and self.take(backlog):
            pass

    def take(self, backlog: Backlog) -> Room | None:
        """Take the node that suits the backlog best, as many times over as it can be filled alike.

        Return what is left of one.
        """
        best = self._best(backlog, starting=True) or self._best(backlog, starting=False)
        if not best:
            return None
        name, room, picks = best
        times = min(family.counts[size] // count for family, size, count in picks)
        times = min(times, self.spare[name] or self.can_order(name))
        if not self.spare[name]:
            self.order(name, times)
            self._ordered[name] += times
            self._work[name].append((picks, times))
        self.spare[name] -= times
        backlog.remove(picks, times)
        return room

    def take_orders(self) -> list[tuple[str, int, str]]:
        """Return each type that has been ordered, how many, and for what."""
        orders = []
        for name, count in sorted(self._ordered.items()):
            work = self._work[name]
            family, size, _ = work[0][0][0]
            counts = [(f, s, n * times) for picks, times in work for f, s, n in picks]
            first = sum(n for f, s, n in counts if f is family and s == size)
            others = sum(n for _, _, n in counts) - first
            more = f", and {others} other requests" if others else ""
            orders.append((name, count, family.need(size).describe(first) + more))
        self._ordered.clear()
        self._work.clear()
        return orders

    def _best(self, backlog: Backlog, starting: bool) -> tuple[str, Room, list[Pick]] | None:
        best, best_score = None, None
        nodes_left = self.spare.total() + max(self.allowed_in_all, 0)
        for name, template in self.templates.items():
            if not (self.spare[name] if starting else self.can_order(name)):
                continue
            room = Room(template.resources, template.labels)
            picks = backlog.pick(room.left, room.labels)
            ranks = [family.rank for family, _, _ in picks if name in family.like.types]
            if not (picks if starting else ranks):
                continue
            count = sum([count for _, _, count in picks])
            score = (
                -min(ranks, default=_PLENTY),
                # Small nodes waste least, but are no use if the limit on nodes comes first.
                min(count * nodes_left, backlog.count),
                _use(template.resources, room.left),
                template.priority,
                count,
                # Of two that the work fills equally, the one with less that was not counted.
                -template.resources.get("memory", 0),
            )
            if best_score is None or score > best_score:
                best, best_score = (name, room, picks), score
        return best


def _use(total: Mapping[str, int], left: Mapping[str, int]) -> float:
    """Return the mean share of a node's resources in use. Memory counts only if it is asked for."""
    shares = [
        1 - left[name] / amount
        for name, amount in total.items()
        if left[name] < amount or name not in IN_BYTES
    ]
    return round(sum(shares) / max(len(shares), 1), 6)
