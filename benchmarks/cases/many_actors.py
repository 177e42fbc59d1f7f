"""Fifty actors that need NumPy, from the first `.remote()` until all have answered."""

import os
import time

import numpy as np
import ray
from measure import run_cases
from session import session

COUNT = 50


@ray.remote
class Member:
    def __init__(self, size):
        self.ones = np.ones(size)

    def introduce(self):
        return int(self.ones.sum()), os.getpid()


def start_50_actors():
    start = time.perf_counter()
    members = [Member.remote(size) for size in range(COUNT)]
    answers = ray.get([member.introduce.remote() for member in members])
    elapsed = time.perf_counter() - start
    assert [size for size, _ in answers] == list(range(COUNT))
    assert len({pid for _, pid in answers}) == COUNT
    return elapsed


if __name__ == "__main__":
    with session():
        run_cases(start_50_actors)
