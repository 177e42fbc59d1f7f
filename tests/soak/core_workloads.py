"""Workloads of tasks, actors and objects. Each checks a round and yields its count of answers."""

import os
import signal
import subprocess
import sys

import numpy as np

import skate as ray

MIB = 2**20
NODE = {"num_cpus": 2, "object_store_memory": 100 * MIB}


@ray.remote(max_retries=-1)
def add(*terms):
    return sum(terms)


@ray.remote
def fan_out(base, count):
    return sum(ray.get([add.remote(base, offset) for offset in range(count)]))


@ray.remote(num_cpus=0)
class Tally:
    def __init__(self, start=0):
        self.total = start

    def add(self, amount):
        self.total += amount
        return self.total

    def pid(self):
        return os.getpid()


def many_tasks(rng, cluster, folder):
    while True:
        base = rng.randrange(10**9)
        firsts = [add.remote(base, index) for index in range(2000)]
        seconds = [add.remote(first, 1) for first in firsts]
        assert ray.get(seconds) == [base + index + 1 for index in range(2000)]
        assert ray.get([fan_out.remote(base, 50) for _ in range(4)]) == [50 * base + 1225] * 4
        yield 4204


def many_actors(rng, cluster, folder):
    while True:
        starts = [rng.randrange(1000) for _ in range(20)]
        actors = [Tally.remote(start) for start in starts]
        totals = [[actor.add.remote(1) for _ in range(50)] for actor in actors]
        for start, refs in zip(starts, totals, strict=True):
            assert ray.get(refs) == list(range(start + 1, start + 51))
        yield len(actors)


DRIVER = """
import sys, skate as ray
ray.init(sys.argv[1])
seed = int(sys.argv[2])
holder = ray.remote(type("Holder", (), {"size": lambda self, value: len(value)})).remote()
twice = ray.remote(lambda x: 2 * x)
large = ray.put(bytes(2**20 + seed))
print(sum(ray.get([twice.remote(seed + i) for i in range(10)])), ray.get(holder.size.remote(large)))
if seed % 3 == 0:
    sys.stdout.flush()
    import os; os.kill(os.getpid(), 9)
"""


def many_drivers(rng, cluster, folder):
    address = ray.get_runtime_context().gcs_address
    while True:
        seeds = [rng.randrange(1000) for _ in range(2)]
        commands = ([sys.executable, "-c", DRIVER, address, str(seed)] for seed in seeds)
        drivers = [subprocess.Popen(line, stdout=subprocess.PIPE, text=True) for line in commands]
        for seed, driver in zip(seeds, drivers, strict=True):
            assert driver.communicate()[0].split() == [str(20 * seed + 90), str(MIB + seed)]
        yield len(drivers)


def actor_deaths(rng, cluster, folder):
    @ray.remote(max_restarts=-1, max_task_retries=-1, num_cpus=0)
    class Fragile:
        def square(self, number):
            if int.from_bytes(os.urandom(2)) % 200 == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            return number**2

    actors = [Fragile.remote() for _ in range(4)]
    while True:
        numbers = [rng.randrange(1000) for _ in range(400)]
        refs = [rng.choice(actors).square.remote(number) for number in numbers]
        ray.kill(rng.choice(actors), no_restart=False)
        assert ray.get(refs) == [number**2 for number in numbers]
        yield len(numbers)


def node_failures(rng, cluster, folder):
    """It replaces the nodes that it kills, or on a given cluster the autoscaler does."""

    @ray.remote(max_retries=-1, scheduling_strategy="SPREAD")
    def grow(array):
        return array + 1

    @ray.remote(num_cpus=0, max_retries=0)
    def kill_own_node():
        os.kill(ray.init(ignore_reinit_error=True)._core.node.pid, signal.SIGKILL)

    here = ray.get_runtime_context().get_node_id()
    while True:
        chains = [ray.put(np.full(MIB // 8, start)) for start in range(4)]
        for step in range(6):
            chains = [grow.remote(chain) for chain in chains]
            if step == 3:
                ray.wait(chains, num_returns=rng.randint(1, 4))
                if cluster:
                    cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
                    cluster.add_node(**NODE)
                elif others := [n for n in ray.nodes() if n["Alive"] and n["NodeID"] != here]:
                    victim = {"ray.io/node-id": rng.choice(others)["NodeID"]}
                    ray.wait([kill_own_node.options(label_selector=victim).remote()], timeout=5)
        assert [set(array[::999]) for array in ray.get(chains)] == [{6}, {7}, {8}, {9}]
        yield 24


def shuffle(rng, cluster, folder):
    """Each round moves more than both stores hold."""
    parts, length = 8, 4 * MIB

    @ray.remote(num_returns=parts)
    def scatter(seed):
        return np.split(np.arange(length) + seed, parts)

    @ray.remote
    def gather(*pieces):
        return sum(int(piece.sum()) for piece in pieces)

    while True:
        seeds = [rng.randrange(1000) for _ in range(parts)]
        pieces = [scatter.remote(seed) for seed in seeds]
        ray.wait([row[0] for row in pieces], num_returns=parts)
        total = sum(ray.get([gather.remote(*column) for column in zip(*pieces, strict=True)]))
        assert total == parts * length * (length - 1) // 2 + length * sum(seeds)
        del pieces
        yield parts * parts


WORKLOADS = (many_tasks, many_actors, many_drivers, actor_deaths, node_failures, shuffle)
