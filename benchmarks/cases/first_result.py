"""The shortest useful program. It is timed from outside, from start to exit."""

import ray


@ray.remote
def answer():
    return 42


ray.init(num_cpus=2, include_dashboard=False)
assert ray.get(answer.remote()) == 42
