"""Shared arrays: tasks search one large NumPy array without ever copying it."""

import numpy as np
import ray


@ray.remote
def nearest(points, query):
    # A read-only view of shared memory: every worker reads the same pages.
    assert not points.flags.writeable
    return int(np.argmax(points @ query))


ray.init()

points = np.random.default_rng(0).normal(size=(100_000, 64))
points /= np.linalg.norm(points, axis=1, keepdims=True)
shared = ray.put(points)

rows = list(range(0, len(points), 5000))
found = ray.get([nearest.remote(shared, points[row] + 0.01) for row in rows])

assert found == rows
print(f"{len(rows)} searches shared one {points.nbytes / 1e6:.0f} MB array")
