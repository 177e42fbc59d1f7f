"""Tasks: count primes in parallel, then add up the counts in another task.

Run it with `skate run examples/quickstart.py`.
"""

import math

import ray


@ray.remote
def count_primes(start, stop):
    return sum(all(n % d for d in range(2, math.isqrt(n) + 1)) for n in range(max(start, 2), stop))


@ray.remote
def add(*counts):
    return sum(counts)


ray.init()

# Each call returns a reference at once, and runs in another process.
counts = [count_primes.remote(start, start + 1000) for start in range(0, 20_000, 1000)]

# A task that is given references starts when they are ready, and receives their values.
total = ray.get(add.remote(*counts))

assert total == 2262
print(f"{len(counts)} tasks found {total} primes below 20,000")
