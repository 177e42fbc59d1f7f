"""Putting and getting objects: small ones, large ones, and one made of references."""

import ray
from large_arrays import seconds_per_byte
from measure import BATCH, run_cases, seconds_each
from session import session


@ray.remote
def put_each(count):
    return [ray.put(index) for index in range(count)]


def put_small():
    def one_round():
        for index in range(BATCH):
            ref = ray.put(index)
        assert ray.get(ref) == BATCH - 1

    return seconds_each(one_round, BATCH)


def get_small():
    ref = ray.put(7)

    def one_round():
        for _ in range(BATCH):
            assert ray.get(ref) == 7

    return seconds_each(one_round, BATCH)


def get_10000_refs():
    count = 10_000
    holder = put_each.remote(count)

    def one_round():
        assert len(ray.get(holder)) == count

    cost = seconds_each(one_round, 1)
    assert ray.get(ray.get(holder)[::100]) == list(range(0, count, 100))
    return cost


def put_100mb():
    return seconds_per_byte(10**8, ray.put, ray.get)


def put_1gb():
    return seconds_per_byte(10**9, ray.put, ray.get)


if __name__ == "__main__":
    with session():
        run_cases(put_small, get_small, get_10000_refs, put_100mb, put_1gb)
