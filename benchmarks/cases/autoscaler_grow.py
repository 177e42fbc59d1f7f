"""From a task's submission to its result on a node that the autoscaler had to launch for it."""

import random
import statistics
import time

from measure import run_cases

import skate as ray
from skate.cluster_utils import AutoscalingCluster

ROUNDS = 3


@ray.remote(num_cpus=1)
class Occupant:
    def node(self):
        return ray.get_runtime_context().get_node_id()


@ray.remote
def node():
    return ray.get_runtime_context().get_node_id()


def seconds_to_grow(head_cpus):
    cluster = AutoscalingCluster({"CPU": head_cpus}, {"worker": {"resources": {"CPU": 1}}})
    cluster.start()
    try:
        ray.init("auto")
        occupants = [Occupant.remote() for _ in range(head_cpus)]
        ray.get([occupant.node.remote() for occupant in occupants])
        # The autoscaler has started by then, and the demand comes at any point of its cycle.
        time.sleep(1 + random.random())
        start = time.perf_counter()
        where = ray.get(node.remote())
        elapsed = time.perf_counter() - start
        assert where != cluster.head_node.node_id
        return elapsed
    finally:
        cluster.shutdown()


def scale_from_zero():
    return statistics.mean(seconds_to_grow(0) for _ in range(ROUNDS))


def scale_when_full():
    return statistics.mean(seconds_to_grow(1) for _ in range(ROUNDS))


if __name__ == "__main__":
    run_cases(scale_from_zero, scale_when_full)
