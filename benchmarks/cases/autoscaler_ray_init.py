"""How long Ray takes to start one local node, with no autoscaler and no task."""

import time

import ray
from measure import CPUS, run_cases


def plain_init():
    start = time.perf_counter()
    ray.init(num_cpus=CPUS)
    elapsed = time.perf_counter() - start
    ray.shutdown()
    return elapsed


if __name__ == "__main__":
    run_cases(scale_from_zero=plain_init, scale_when_full=plain_init)
