"""A started runtime that has answered once and gone quiet: where every Ray case begins."""

import contextlib

import ray
from measure import CPUS
from process_tree import wait_until_quiet


@contextlib.contextmanager
def session():
    ray.init(num_cpus=CPUS, include_dashboard=False)
    try:
        assert ray.get(ray.remote(lambda: 42).remote()) == 42
        wait_until_quiet()
        yield
    finally:
        ray.shutdown()
