"""Large workflows, resuming, continuations and virtual actors."""

import functools
import os
import time

import ray
from measure import BATCH, run_cases
from ray import workflow
from workflow_steps import chain, fan_out, increment, session, total
from workflow_timing import WARM_UP_STEPS, seconds_per_step, storage_folder


@functools.cache
def step_seconds(shape, steps):
    shape(WARM_UP_STEPS)
    start = time.perf_counter()
    shape(steps)
    return (time.perf_counter() - start) / steps


def workflow_100k():
    return step_seconds(fan_out, 100_000)


def workflow_slowdown():
    return step_seconds(fan_out, 100_000) / step_seconds(fan_out, 10_000)


def workflow_long_chain():
    return step_seconds(chain, 100_000)


def workflow_long_slowdown():
    return step_seconds(chain, 100_000) / step_seconds(chain, 10_000)


@ray.remote
def total_if_allowed(flag, *values):
    assert os.path.exists(flag)
    return sum(values)


def workflow_resume():
    """Only the last step is left, and it needs all the others' results: the most to read."""
    steps = 10_000
    with storage_folder() as folder:
        graph = total_if_allowed.bind(f"{folder}/flag", *map(increment.bind, range(steps)))
        ray.wait([failed := workflow.run_async(total.bind(graph), workflow_id="resumed")])
        assert failed.exception()
        os.mkdir(f"{folder}/flag")
        start = time.perf_counter()
        assert workflow.resume("resumed") == steps * (steps + 1) // 2
        return time.perf_counter() - start


@ray.remote
def count_down(steps):
    return workflow.continuation(count_down.bind(steps - 1)) if steps > 1 else "done"


def workflow_recursion():
    def recurse(steps):
        assert workflow.run(count_down.bind(steps)) == "done"

    return seconds_per_step(recurse)


@workflow.virtual_actor
class Counter:
    value = 0

    def add(self):
        self.value += 1
        return self.value


def workflow_actor_serial():
    def write(count):
        results = [counter.add.run() for _ in range(count)]
        assert results[-1] - results[0] == count - 1

    counter = Counter.get_or_create("serial")
    return seconds_per_step(write)


def workflow_actor_many():
    def write(count):
        assert len(set(ray.get([counter.add.run_async() for _ in range(count)]))) == count

    counter = Counter.get_or_create("many")
    return seconds_per_step(write, BATCH)


if __name__ == "__main__":
    with session():
        run_cases(
            workflow_100k,
            workflow_slowdown,
            workflow_long_chain,
            workflow_long_slowdown,
            workflow_resume,
            workflow_recursion,
            workflow_actor_serial,
            workflow_actor_many,
        )
