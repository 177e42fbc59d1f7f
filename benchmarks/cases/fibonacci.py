"""Recursion as nested tasks: every parent blocks in `get`, and so holds on to a worker."""

import time

import ray
from measure import run_cases, seconds_each
from session import session


@ray.remote
def fib(n):
    if n < 2:
        return n
    return sum(ray.get([fib.remote(n - 1), fib.remote(n - 2)]))


def seconds_for(n, expected):
    start = time.perf_counter()
    assert ray.get(fib.remote(n)) == expected
    return time.perf_counter() - start


def fib_7():
    """The first call, which has to start the workers that the recursion needs."""
    return seconds_for(7, 13)


def fib_7_repeated():
    return seconds_each(lambda: seconds_for(7, 13), 1)


def fib_15():
    return seconds_for(15, 610)


if __name__ == "__main__":
    with session():
        run_cases(fib_7, fib_7_repeated, fib_15)
