"""`get` of an array that is ready on another node.

As with a large `put`, the figure is the median after a warm-up, on memory that was used before.
"""

import statistics
import time

import numpy as np
import ray
from measure import run_cases
from process_tree import wait_until_quiet
from three_nodes import three_nodes

SIZE = 10**9
WARM_UPS = 3
TIMED = 5


@ray.remote(num_cpus=1)
class Source:
    def __init__(self):
        self.array = np.ones(SIZE, dtype=np.uint8)

    def stamped(self, stamp):
        self.array[::4096] = stamp
        return self.array


def time_transfer(source, stamp):
    ref = source.stamped.remote(stamp)
    assert ray.wait([ref], timeout=120, fetch_local=False)[0]
    start = time.perf_counter()
    array = ray.get(ref)
    elapsed = time.perf_counter() - start
    assert array.size == SIZE and (array[::4096] == stamp).all() and array[-1] == 1
    return elapsed


def transfer_1gb():
    source, durations = Source.remote(), []
    for stamp in range(WARM_UPS + TIMED):
        # Both stores free the last copy meanwhile, so its memory can be used again.
        wait_until_quiet()
        durations.append(time_transfer(source, stamp))
    return statistics.median(durations[WARM_UPS:]) / SIZE


if __name__ == "__main__":
    with three_nodes(object_store_memory=int(2.2 * SIZE)):
        run_cases(transfer_1gb)
