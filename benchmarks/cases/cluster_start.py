"""From `Cluster()` until a task has answered from each of three nodes."""

import time

from measure import run_cases
from three_nodes import just_started


def cluster_start():
    start = time.perf_counter()
    with just_started():
        return time.perf_counter() - start


if __name__ == "__main__":
    run_cases(cluster_start)
