"""Made-up clusters for the plan and the fleet."""

import itertools

from skate.api.options import in_parts
from skate.autoscaler.config import parse_config
from skate.autoscaler.plan import Worker, plan
from skate.autoscaler.providers import Machine
from skate.autoscaler.providers.base import MACHINE_LABEL, TYPE_LABEL
from skate.wire.control_messages import Load, NodeLoad
from skate.wire.records import Group, GroupSpec, NodeInfo, Shape
from skate.wire.shapes import NODE_ID_LABEL, fits, selects

SMALL = {"resources": {"CPU": 2}}
LARGE = {"resources": {"CPU": 16}}
GPU = {"resources": {"CPU": 8, "GPU": 4}}


def amounts(resources):
    return tuple(sorted(in_parts(resources).items()))


def shape(*selectors, **resources):
    return Shape(amounts(resources), selectors=tuple(tuple(each.items()) for each in selectors))


def group(strategy, *bundles, selectors=None, placed=None):
    pairs = [tuple(each.items()) for each in selectors or [{}] * len(bundles)]
    spec = GroupSpec("0" * 36, 1, 0, list(map(amounts, bundles)), pairs, strategy, "team")
    return Group(spec, nodes=placed or {})


class Scene:
    """A head, and whatever workers and demand a test adds."""

    def __init__(self, types, head=None, provider="fake_multinode", **settings):
        file = {"cluster_name": "made-up", "provider": {"type": provider}, "max_workers": 100}
        self.config = parse_config({**file, "available_node_types": types, **settings})
        self.nodes, self.workers, self.groups, self.wants = [], [], [], []
        self.requested, self.failing = [], {}
        self._ids = (f"m{number:05}" for number in itertools.count())
        self.head = self.add_node(head or {}, {}, is_head=True)

    def add_node(self, resources, labels, is_head=False, busy=False, idle=0.0):
        number, total = len(self.nodes) + 1, in_parts(resources)
        labels = {**labels, NODE_ID_LABEL: f"{number:056x}"}
        info = NodeInfo(f"{number:056x}", "10.0.0.1", "", total, labels, [], False, 0, "", "")
        info.is_head, info.number = is_head, number
        free = {} if busy else dict(total)
        self.nodes.append(NodeLoad(info, total, free, idle, gpu_room=total.get("GPU", 0)))
        return self.nodes[-1]

    def start(self, node_type, state="running", note="", **facts):
        """Add a machine that has no node yet."""
        self.workers.append(Worker(Machine(next(self._ids), node_type, state, note), **facts))
        return self.workers[-1].machine

    def join(self, machine, found=None, **facts):
        spec = self.config.available_node_types[machine.node_type]
        labels = {**spec.labels, TYPE_LABEL: machine.node_type, MACHINE_LABEL: machine.id}
        return self.add_node({**(found or {}), **spec.resources}, labels, **facts)

    def run(self, node_type, **facts):
        return self.join(self.start(node_type), **facts)

    def want(self, count, *selectors, **resources):
        self.wants.append((shape(*selectors, **resources), count))
        return self

    def load(self):
        living = [node.info for node in self.nodes if not node.info.death]

        def is_feasible(wanted):
            large = (info for info in living if fits(wanted.resources, info.resources))
            return any(selects(s, info) for info in large for s in wanted.selectors or [()])

        waiting = [want for want in self.wants if is_feasible(want[0])]
        infeasible = [want for want in self.wants if not is_feasible(want[0])]
        return Load(0, self.nodes, waiting, infeasible, self.groups)

    def plan(self):
        return plan(self.config, self.load(), self.workers, self.requested, self.failing)

    def launches(self):
        counts = {}
        for launch in self.plan().launches:
            counts[launch.node_type] = counts.get(launch.node_type, 0) + launch.machines
        return counts

    def removals(self):
        return {removal.machine.id: removal.reason for removal in self.plan().removals}
