"""Which machines to launch, drain and terminate: a pure function of one snapshot.

Nodes are ordered first for `min_workers`, then for `request_resources`, then for waiting work, and
each step counts on the nodes of those before it. A machine counts against `max_workers` from its
launch until it is gone, or has ended and only waits to be cleared away.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Final, Literal, NamedTuple

from skate.autoscaler.config import ClusterConfig
from skate.autoscaler.demand import Demand
from skate.autoscaler.providers.base import MACHINE_LABEL, Machine
from skate.autoscaler.supply import Room, Supply, templates_of
from skate.wire.control_messages import Load, NodeLoad
from skate.wire.records import Shape

# How long a running machine has for its node to join.
JOIN_SECONDS: Final = 600.0
# However small the cluster, this many of a type may be starting.
_LEAST_STARTING: Final = 5

Action = Literal["", "launching", "draining", "terminating"]


class Worker(NamedTuple):
    machine: Machine
    # For how long the machine has been in its state.
    seconds: float = 0.0
    # What the autoscaler is doing to it.
    action: Action = ""
    # False for a while after its node has refused.
    may_drain: bool = True


class Launch(NamedTuple):
    node_type: str
    machines: int
    reason: str


class Removal(NamedTuple):
    machine: Machine
    reason: str
    # The node to drain first, which may refuse.
    node_id: str = ""
    # Whether it broke, and if so whether it had a node by then.
    fault: Literal["", "no node", "node died"] = ""


class Plan(NamedTuple):
    launches: list[Launch]
    removals: list[Removal]
    # What gets no new node, and why.
    unmet: list[str]
    # The living node of each machine that has one.
    nodes: dict[str, NodeLoad]


def plan(
    config: ClusterConfig,
    load: Load,
    workers: Iterable[Worker],
    requested: Sequence[tuple[Shape, int]] = (),
    failing: Mapping[str, str] = {},
) -> Plan:
    """`requested` is from `request_resources`, and `failing` says why types are not launched."""
    return _Planner(config, load, workers, failing).decide(requested)


class _Planner:
    def __init__(
        self,
        config: ClusterConfig,
        load: Load,
        workers: Iterable[Worker],
        failing: Mapping[str, str],
    ) -> None:
        self._config = config
        self._load = load
        self._failing = failing
        self._plan = Plan([], [], [], {})
        self._starting: list[Worker] = []
        self._serving: list[tuple[Worker, NodeLoad]] = []
        # Living nodes that are no machine's: the head, and any that were started by hand.
        self._fixed: list[NodeLoad] = []
        workers = sorted(workers, key=lambda worker: worker.machine.id)
        self._sort_out(workers)
        self._starting_counts = Counter(worker.machine.node_type for worker in self._starting)
        self._serving_counts = Counter(worker.machine.node_type for worker, _ in self._serving)
        self._idle_limits = {
            name: config.idle_seconds(name) for name in config.available_node_types
        }
        templates = templates_of(config, (node.info for node in load.nodes))
        counts = Counter(
            worker.machine.node_type
            for worker in workers
            if (worker.machine.state, worker.action) != ("ended", "terminating")
        )
        allowed = {n: config.worker_limit(n) - counts[n] for n in templates if n not in failing}
        starting = {name: self._starting_counts[name] for name in templates}
        in_all = config.worker_limit() - counts.total()
        self._supply = Supply(templates, Counter(starting), Counter(allowed), in_all)

    def decide(self, requested: Sequence[tuple[Shape, int]]) -> Plan:
        supply, launches = self._supply, self._plan.launches
        self._keep_minimum()
        nodes = self._fixed + [node for _, node in sorted(self._serving, key=self._dispensability)]
        demand = Demand(supply, [n.info for n in nodes], [n.info for n in self._fixed])

        # A request is for the cluster's size, whatever runs on it.
        coming = supply.spare.copy()
        whole = [Room(n.info.resources, n.info.labels, n.info.number) for n in nodes if requested]
        demand.meet_request(requested, whole)
        for name, count, work in supply.take_orders():
            launches.append(Launch(name, count, f"request_resources asks for {work}"))
            coming[name] += count
        unrequested, supply.spare = supply.spare, coming.copy()

        rooms = list(map(_room_on, nodes))
        demand.meet_load(self._load, rooms)
        for name, count, work in supply.take_orders():
            speed = math.ceil(min(self._config.upscaling_speed, 1e9) * self._serving_counts[name])
            now = max(0, min(count, max(speed, _LEAST_STARTING) - coming[name]))
            if now:
                launches.append(Launch(name, now, f"no room for {work}"))
            if now < count:
                self._plan.unmet.append(f"{count - now} more of {name}: held by upscaling_speed")

        self._explain(demand)
        wanted = {room.number for room in (*whole, *rooms) if room.is_wanted}
        self._shrink(wanted, unrequested & supply.spare)
        return self._plan

    def _sort_out(self, workers: Iterable[Worker]) -> None:
        """Pair machines with nodes, and remove those that have lost theirs or never got one."""
        labelled: dict[str, NodeLoad] = {}
        others: dict[str, list[NodeLoad]] = {}
        for node in self._load.nodes:
            info = node.info
            if not info.is_head and (machine_id := info.labels.get(MACHINE_LABEL)):
                if not info.death or machine_id not in labelled:
                    labelled[machine_id] = node
            elif not (info.death or info.serves_one_driver):
                others.setdefault("head" if info.is_head else info.ip, []).append(node)
        for worker in workers:
            machine, action = worker.machine, worker.action
            at_its_ip = others.get(machine.ip)
            own = labelled.get(machine.id) or (at_its_ip.pop() if at_its_ip else None)
            if own and not own.info.death:
                self._plan.nodes[machine.id] = own
            if action in ("draining", "terminating"):
                continue
            if not action and (removal := _if_broken(worker, own)):
                self._plan.removals.append(removal)
            elif not own:
                self._starting.append(worker)
            elif not own.info.death:
                self._serving.append((worker, own))
        self._fixed = [node for nodes in others.values() for node in nodes]

    def _keep_minimum(self) -> None:
        for name in self._supply.templates:
            least = self._config.available_node_types[name].min_workers
            missing = least - self._starting_counts[name] - self._serving_counts[name]
            if (count := min(missing, self._supply.can_order(name))) > 0:
                self._supply.order(name, count)
                self._plan.launches.append(Launch(name, count, f"min_workers is {least}"))

    def _dispensability(self, pair: tuple[Worker, NodeLoad]) -> tuple[bool, bool, int]:
        """Work is counted onto the nodes that would stay anyway, so that the others can go."""
        worker, node = pair
        is_idle = node.idle_seconds > self._idle_limits.get(worker.machine.node_type, 0)
        return is_idle, "GPU" in node.info.resources, node.info.number

    def _shrink(self, wanted: set[int], unwanted_starting: Counter[str]) -> None:
        config, types = self._config, self._config.available_node_types
        counts = self._starting_counts + self._serving_counts
        limits = {name: config.worker_limit(name) for name in types}
        too_many = counts.total() - config.worker_limit()
        idle = [pair for pair in self._serving if pair[1].idle_seconds and pair[0].may_drain]
        idle.sort(key=lambda pair: -pair[1].idle_seconds)
        for worker, node in (*((worker, None) for worker in self._starting), *idle):
            machine, name = worker.machine, worker.machine.node_type
            if worker.action or (name in types and counts[name] <= types[name].min_workers):
                continue
            if name not in types:
                reason = "its type is no longer in the file"
            elif too_many > 0 or counts[name] > limits[name]:
                reason = "there are more than max_workers"
            elif node:
                if node.idle_seconds <= self._idle_limits[name] or node.info.number in wanted:
                    continue
                reason = f"idle for over {self._idle_limits[name]:g} s"
            elif (
                machine.state == "pending"
                and unwanted_starting[name] > 0
                and worker.seconds > self._idle_limits[name]
            ):
                reason = "still pending, and no longer needed"
                unwanted_starting[name] -= 1
            else:
                continue
            counts[name] -= 1
            too_many -= 1
            self._plan.removals.append(Removal(machine, reason, node.info.id if node else ""))

    def _explain(self, demand: Demand) -> None:
        for what, types in demand.unmet:
            why = "; ".join(dict.fromkeys(map(self._obstacle, types))) or "no node type can hold it"
            self._plan.unmet.append(f"{what}: {why}")
        for what in demand.denied_gpus:
            self._plan.unmet.append(f"{what}: only GPU nodes would do, and it asks for no GPU")

    def _obstacle(self, node_type: str) -> str:
        if node_type in self._failing:
            return f"{node_type} is failing to launch"
        if self._supply.allowed[node_type] < self._supply.allowed_in_all:
            return f"max_workers of {node_type} is {self._config.worker_limit(node_type)}"
        return f"max_workers is {self._config.worker_limit()}"


def _if_broken(worker: Worker, node: NodeLoad | None) -> Removal | None:
    machine = worker.machine
    if node and node.info.death:
        note = f" ({machine.note})" if machine.state == "ended" and machine.note else ""
        return Removal(machine, f"its node {node.info.death}{note}", fault="node died")
    if machine.state == "ended":
        reason = machine.note or "it has ended"
        return Removal(machine, reason, fault="node died" if node else "no node")
    if not node and machine.state == "running" and worker.seconds > JOIN_SECONDS:
        return Removal(machine, f"its node did not join in {JOIN_SECONDS:g} s", fault="no node")
    return None


def _room_on(node: NodeLoad) -> Room:
    room = Room(node.free, node.info.labels, node.info.number)
    if "GPU" in room.left:
        room.left["GPU"] = min(room.left["GPU"], node.gpu_room)
    return room
