"""Seeded random programs give the right answers while nodes and control are killed at random.

Set SEEDS to run more of them.
"""

import os
import random
import time

import numpy as np
import pytest
from drills import on, wait_until_stored
from support import available, get, wait_until

import skate as ray

LARGE = 40_000


def value_of(item):
    return int(np.max(item))


@ray.remote(max_retries=-1)
def combine(size, salt, *items):
    time.sleep(0.002)
    return np.full(size, (salt + sum(map(value_of, items))) % 1009)


@ray.remote(max_retries=-1)
def combine_nested(size, salt, refs):
    return np.full(size, (salt + sum(map(value_of, ray.get(refs)))) % 1009)


@ray.remote(max_retries=-1)
def delegate(size, salt, *items):
    return np.full(size, value_of(ray.get(combine.remote(1, salt, *items))))


@ray.remote(max_retries=-1, num_returns=2)
def combine_twice(size, salt, *items):
    return [np.full(size, (salt + sum(map(value_of, items))) % 1009)] * 2


@ray.remote(max_restarts=-1, max_task_retries=-1)
class Calculator:
    def combine(self, salt, *items):
        return (salt + sum(map(value_of, items))) % 1009


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 3))))
def test_answers_are_right_and_everything_is_freed(start_cluster, seed):
    cluster, rng = start_cluster(1, 2, 2), random.Random(seed)
    head, *others = cluster.nodes
    actors = [on(node, Calculator, True).remote() for node in others]
    values = [(ray.put(np.full(LARGE, 1)), 1)]

    def step():
        refs, numbers = zip(*rng.choices(values[-30:], k=rng.randint(1, 3)), strict=True)
        size, salt = rng.choice([1, LARGE, 8 * LARGE]), rng.randrange(1009)
        function = rng.choice([combine, combine_twice, delegate, combine_nested, None])
        if function is None:
            ref = rng.choice(actors).combine.remote(salt, *refs)
        else:
            arguments = [list(refs)] if function is combine_nested else refs
            if (chance := rng.random()) < 0.5:
                function = on(rng.choice(others), function, True)
            elif chance < 0.7:
                function = function.options(scheduling_strategy="SPREAD")
            ref = function.remote(size, salt, *arguments)
            ref = rng.choice(ref) if isinstance(ref, list) else ref
        values.append((ref, (salt + sum(numbers)) % 1009))
        if rng.random() < 0.4:
            del values[rng.randrange(len(values) - 1)]

    for _ in range(4):
        for _ in range(40):
            step()
        get(rng.choice(values[-20:])[0])
        if outage := rng.random() < 0.3:
            cluster.kill_control()
        cluster.remove_node(others.pop(rng.randrange(2)), allow_graceful=rng.random() < 0.2)
        if outage:
            cluster.restart_control()
        others.append(cluster.add_node(num_cpus=2))

    assert [value_of(get(ref)) for ref, _ in values] == [number for _, number in values]
    values.clear()
    actors.clear()
    wait_until(lambda: available("CPU") == 5, "every CPU is free")
    wait_until_stored([head, *others], [0, 0, 0])
