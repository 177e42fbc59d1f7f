"""From a `kill -9` on another node to the right answer at the driver."""

import os
import signal
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import ray
from measure import run_cases
from process_tree import wait_until_quiet
from three_nodes import three_nodes

KILLS = 5
LENGTH = 1_000_000


@ray.remote(num_cpus=1, max_retries=1)
def stall_once(note):
    if not note.is_symlink():
        # A link appears whole, where a file could be seen before its contents.
        note.symlink_to(str(os.getpid()))
        time.sleep(600)
    return os.getpid()


@ray.remote(num_cpus=1, max_restarts=-1, max_task_retries=-1)
class Tally:
    count = 0

    def add(self):
        self.count += 1
        return os.getpid(), self.count


@ray.remote(num_cpus=1, num_returns=2)
def large_result():
    """The second value is small, so it says where the first is without fetching it."""
    here = ray.get_runtime_context().get_node_id()
    return (here, np.arange(LENGTH)), here


def after_killing(pid, get_answer):
    """Return the seconds that it took, and the answer."""
    wait_until_quiet()
    start = time.perf_counter()
    os.kill(pid, signal.SIGKILL)
    answer = ray.get(get_answer(), timeout=60)
    return time.perf_counter() - start, answer


def kill_one_worker():
    with tempfile.TemporaryDirectory() as folder:
        note = Path(folder, "pid")
        ref = stall_once.remote(note)
        while not note.is_symlink():
            assert not ray.wait([ref], timeout=0.01)[0]
        victim = int(os.readlink(note))
        seconds, pid = after_killing(victim, lambda: ref)
    assert pid != victim
    return seconds


def worker_kill():
    with three_nodes():
        return statistics.median(kill_one_worker() for _ in range(KILLS))


def actor_kill():
    with three_nodes():
        tally, durations = Tally.remote(), []
        pids = [ray.get(tally.add.remote())[0]]
        for _ in range(KILLS):
            seconds, (pid, count) = after_killing(pids[-1], tally.add.remote)
            assert pid not in pids and count == 1
            pids.append(pid)
            durations.append(seconds)
        return statistics.median(durations)


def node_kill():
    """The only copy of a result dies with its node, and the other node computes it again."""
    with three_nodes() as cluster:
        ref, maker = large_result.remote()
        by_id = {node.node_id: node for node in cluster.worker_nodes}
        doomed = by_id.pop(ray.get(maker))
        wait_until_quiet()
        start = time.perf_counter()
        cluster.remove_node(doomed, allow_graceful=False)
        rebuilder, array = ray.get(ref, timeout=120)
        seconds = time.perf_counter() - start
        assert rebuilder in by_id and np.array_equal(array, np.arange(LENGTH))
        return seconds


if __name__ == "__main__":
    run_cases(worker_kill, actor_kill, node_kill)
