"""A cluster of three nodes on one machine, which talk to each other only over TCP.

The driver's node has no CPU, so whatever needs one runs on another node.
"""

import contextlib
import os

import ray
from process_tree import wait_until_quiet
from ray.cluster_utils import Cluster
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

STORE_BYTES = 200 * 2**20
# Where the nodes listen, if not where they would by default.
NODE_IP = os.environ.get("BENCHMARK_NODE_IP")


@ray.remote(num_cpus=0)
def node_id():
    return ray.get_runtime_context().get_node_id()


def add_node(cluster, **settings):
    address = {"node_ip_address": NODE_IP} if NODE_IP else {}
    return cluster.add_node(**{"object_store_memory": STORE_BYTES, **address, **settings})


@contextlib.contextmanager
def just_started(**settings):
    """The cluster, as soon as each node has run a task."""
    cluster = Cluster()
    try:
        nodes = [add_node(cluster, num_cpus=0, include_dashboard=False, **settings)]
        nodes += [add_node(cluster, num_cpus=1, **settings) for _ in range(2)]
        ray.init(address=cluster.address)
        ids = [node.node_id for node in nodes]
        places = [NodeAffinitySchedulingStrategy(id, soft=False) for id in ids]
        assert ray.get([node_id.options(scheduling_strategy=p).remote() for p in places]) == ids
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


@contextlib.contextmanager
def three_nodes(**settings):
    with just_started(**settings) as cluster:
        assert ray.get_runtime_context().get_node_id() == cluster.head_node.node_id
        assert not NODE_IP or {node["NodeManagerAddress"] for node in ray.nodes()} == {NODE_IP}
        wait_until_quiet()
        yield cluster
