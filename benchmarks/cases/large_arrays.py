"""Timing of one large copy, shared by `put` and the plain copy that it is compared with.

The first touch of a page can cost forty times the copy, and a store that frees in the background
still lands on fresh pages now and then. So this warms up by volume and takes the median copy:
a mean would measure the machine's page faults.
"""

import statistics
import time

import numpy as np
from process_tree import wait_until_quiet

WARM_UP_BYTES = 3 * 10**9
TIMED_BYTES = 7 * 10**9


def seconds_per_byte(size, copy, read_back):
    source = np.ones(size, dtype=np.uint8)

    def time_copies(volume):
        durations = []
        for _ in range(volume // size):
            start = time.perf_counter()
            copy(source)
            durations.append(time.perf_counter() - start)
        return durations

    wait_until_quiet()
    time_copies(WARM_UP_BYTES)
    cost = statistics.median(time_copies(TIMED_BYTES)) / size
    source[-1] = 2
    result = read_back(copy(source))
    assert result.size == size and result[:-1:4096].all() and result[-1] == 2
    return cost
