"""Tasks, actors and probes that the cluster's tests share."""

import os

import numpy as np
from support import MIB, wait_until

import skate as ray
from skate.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)


def here():
    return ray.get_runtime_context().get_node_id()


def on(node, remote, soft=False, **options):
    """Tie a function or class to a node, or a node's id. A `soft` tie ends when the node does."""
    strategy = NodeAffinitySchedulingStrategy(getattr(node, "node_id", node), soft)
    return remote.options(scheduling_strategy=strategy, **options)


def inside(group, remote, index=-1, **options):
    strategy = PlacementGroupSchedulingStrategy(group, index)
    return remote.options(scheduling_strategy=strategy, **options)


def ids(nodes):
    return {node.node_id for node in nodes}


def living():
    return {node["NodeID"] for node in ray.nodes() if node["Alive"]}


def crash(cluster, node):
    """Kill a node, and wait until the cluster knows."""
    cluster.remove_node(node, allow_graceful=False)
    wait_until(lambda: node.node_id not in living(), "the node is declared dead")


def stored(node):
    """How many whole MiB of a node's shared memory are in use."""
    load = ray.util.cluster_load()["nodes"][node.node_id]
    name = "object_store_memory"
    return int(load["total"][name] - load["free"].get(name, 0)) // MIB


def wait_until_stored(nodes, sizes):
    wait_until(lambda: [stored(node) for node in nodes] == sizes, f"the stores hold {sizes} MiB")


def array(value, mib=1):
    return np.full(mib * MIB, value, np.uint8)


@ray.remote
def where(*_):
    return here()


@ray.remote
def hold(gate, *_):
    gate.pass_through()
    return here()


@ray.remote
def make(value, mib=1, runs=None):
    if runs:
        runs.write(value)
    return array(value, mib)


@ray.remote
def summary(values):
    """Return the least and the greatest, which for an undamaged `array` are its value."""
    return int(values.min()), int(values.max())


@ray.remote
class Counter:
    def __init__(self, count=0):
        self.count = count

    def add(self, amount=1):
        self.count += amount
        return self.count

    def where(self):
        return here()

    def pid(self):
        return os.getpid()

    def run(self, function, *args):
        return function(*args)


@ray.remote
class Keeper:
    kept = None

    def keep(self, value):
        self.kept = value

    def give(self):
        return self.kept

    def read(self):
        return int(ray.get(self.kept[0]).max())
