"""One plan for 2,000 nodes, 100,000 waiting requests and 100 placement groups.

The nodes are of four types. A tenth are starting, a tenth idle, and the rest full or partly so. The
cluster may double, and the requests are more than even that holds.
"""

import functools
import random

from measure import SECONDS, mean_round_seconds, run_cases

from skate.api.options import in_parts
from skate.autoscaler.config import parse_config
from skate.autoscaler.plan import Worker, plan
from skate.autoscaler.providers.base import MACHINE_LABEL, TYPE_LABEL, Machine
from skate.wire.control_messages import Load, NodeLoad
from skate.wire.records import Group, GroupSpec, NodeInfo, Shape

NODES = 2000
REQUESTS = 100_000
GIB = 2**30
TYPES = {
    "small": {"resources": {"CPU": 8, "memory": 32 * GIB}, "labels": {"zone": "a"}},
    "large": {"resources": {"CPU": 64, "memory": 256 * GIB}, "labels": {"zone": "b"}},
    "roomy": {"resources": {"CPU": 16, "memory": 512 * GIB}, "labels": {"zone": "a"}},
    "gpu": {"resources": {"CPU": 32, "GPU": 8, "memory": 256 * GIB}, "labels": {"zone": "b"}},
}


def some_amounts(rng):
    needs = {
        "CPU": rng.choice([0.5, 1, 1, 2, 4, 8]),
        "GPU": rng.choice([0] * 8 + [0.5, 1]),
        "memory": rng.randrange(GIB // 4, 16 * GIB),
    }
    return tuple(sorted(in_parts(needs).items()))


def some_nodes(rng):
    workers, nodes = [], []
    for number in range(1, NODES + 1):
        name = rng.choice(list(TYPES))
        workers.append(Worker(Machine(f"m{number}", name)))
        if rng.random() < 0.1:
            continue
        total = in_parts(TYPES[name]["resources"])
        labels = {**TYPES[name]["labels"], TYPE_LABEL: name, MACHINE_LABEL: f"m{number}"}
        info = NodeInfo(f"{number:056x}", "", "", total, labels, [], False, 0, "", "")
        info.is_head, info.number = False, number
        eighths = rng.choice([0, 0, 0, 0, 0, 1, 1, 2, 8])
        free = {resource: amount * eighths // 8 for resource, amount in total.items() if eighths}
        nodes.append(NodeLoad(info, total, free, float(eighths == 8), total.get("GPU", 0)))
    return workers, nodes


def seconds_to_plan(shapes):
    rng = random.Random(0)
    file = {"cluster_name": "large", "provider": {"type": "fake_multinode"}}
    config = parse_config({**file, "max_workers": 2 * NODES, "available_node_types": TYPES})
    workers, nodes = some_nodes(rng)
    selectors = [(), (), (), ((("zone", "a"),),)]
    waiting = [
        (Shape(some_amounts(rng), selectors=rng.choice(selectors)), REQUESTS // shapes)
        for _ in range(shapes)
    ]
    strategies = ["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"] * 25
    groups = [
        Group(GroupSpec(f"{index:036x}", 1, 0, [some_amounts(rng)] * 4, [()] * 4, strategy))
        for index, strategy in enumerate(strategies)
    ]
    load = Load(0, nodes, waiting, [], groups)
    assert sum(launch.machines for launch in plan(config, load, workers).launches) > NODES // 4
    return mean_round_seconds(lambda: plan(config, load, workers), SECONDS)


if __name__ == "__main__":
    run_cases(
        plan_100_shapes=functools.partial(seconds_to_plan, 100),
        plan_1000_shapes=functools.partial(seconds_to_plan, 1000),
        plan_all_different=functools.partial(seconds_to_plan, REQUESTS),
    )
