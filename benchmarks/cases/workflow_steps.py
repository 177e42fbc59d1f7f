"""Durable steps that do nothing. The time includes building the graph."""

import contextlib

import ray
from measure import CPUS, run_cases
from ray import workflow
from workflow_timing import seconds_per_step, storage_folder


@ray.remote
def increment(value):
    return value + 1


@ray.remote
def total(*values):
    return sum(values)


def chain(steps):
    node = 0
    for _ in range(steps):
        node = increment.bind(node)
    assert workflow.run(node) == steps


def fan_out(steps):
    graph = total.bind(*(increment.bind(index) for index in range(steps)))
    assert workflow.run(graph) == steps * (steps + 1) // 2


@contextlib.contextmanager
def session():
    with (
        storage_folder() as folder,
        ray.init(num_cpus=CPUS, include_dashboard=False, storage=folder),
    ):
        yield


if __name__ == "__main__":
    with session():
        run_cases(
            workflow_chain=lambda: seconds_per_step(chain),
            workflow_fan_out=lambda: seconds_per_step(fan_out),
            workflow_single=lambda: seconds_per_step(chain, 1),
        )
