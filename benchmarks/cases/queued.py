"""A long backlog: tasks are submitted while every CPU is held, then released and read."""

import contextlib
import functools
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import ray
from measure import CPUS, run_cases
from process_tree import adopt_orphans, pss_bytes, wait_until_quiet
from session import session


class PerTask(NamedTuple):
    seconds: float
    memory: float


@ray.remote
def echo(value):
    return value


@ray.remote
def hold_cpu(marker):
    # Waiting on a reference would lend the CPU to the backlog; waiting on a file does not.
    marker.touch()
    while marker.exists():
        time.sleep(0.01)


@contextlib.contextmanager
def every_cpu_held():
    with tempfile.TemporaryDirectory() as folder:
        markers = [Path(folder, str(index)) for index in range(CPUS)]
        holders = [hold_cpu.remote(marker) for marker in markers]
        while not all(marker.exists() for marker in markers):
            time.sleep(0.01)
        yield
    ray.get(holders)


def drain_backlog(count, memory_at_rest):
    with every_cpu_held():
        start = time.perf_counter()
        refs = [echo.remote(index) for index in range(count)]
        submitting = time.perf_counter() - start
        wait_until_quiet()
        assert not ray.wait([refs[0], refs[-1]], timeout=0)[0], "the tasks were not queued"
        memory = pss_bytes() - memory_at_rest
        start = time.perf_counter()
    values = ray.get(refs)
    draining = time.perf_counter() - start
    assert values == list(range(count))
    return PerTask((submitting + draining) / count, memory / count)


@functools.cache
def backlogs():
    # One baseline for both, so memory that the short backlog leaves behind counts for the long.
    memory_at_rest = pss_bytes()
    return {count: drain_backlog(count, memory_at_rest) for count in (10**5, 10**6)}


def queued_rate():
    return backlogs()[10**6].seconds


def queued_slowdown():
    return backlogs()[10**6].seconds / backlogs()[10**5].seconds


def queued_memory_100k():
    return backlogs()[10**5].memory


def queued_memory_1m():
    return backlogs()[10**6].memory


if __name__ == "__main__":
    adopt_orphans()
    with session():
        run_cases(queued_rate, queued_slowdown, queued_memory_100k, queued_memory_1m)
