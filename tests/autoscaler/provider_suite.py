"""The tests that every provider must pass.

Subclass `ProviderSuite` as `Test...`, and give it the fixture `cluster_file`. Override `address`
too if nodes cannot reach a head on loopback.
"""

import os
from concurrent.futures import ThreadPoolExecutor

import msgspec
import psutil
import pytest
from support import is_running, kill, wait_for_exit, wait_until

from skate.autoscaler.config import parse_config
from skate.autoscaler.providers import provider_class
from skate.autoscaler.providers.base import MACHINE_LABEL, TYPE_LABEL, new_machine_id
from skate.cluster_utils import Cluster
from skate.runtime.launch import read_load
from skate.wire.shapes import as_floats

# What `cluster_file` must have as the node type "worker", besides its `node_config`.
WORKER = {"resources": {"CPU": 1, "it's $big": 2}, "labels": {"zone": "a"}, "max_workers": 2}


def node_of(address, machine_id):
    """Wait for a machine's node to join, and return its `NodeInfo`."""

    def find():
        infos = (node.info for node in read_load(address).nodes)
        return next((i for i in infos if i.labels.get(MACHINE_LABEL) == machine_id), None)

    return wait_until(find, f"the node of {machine_id} joins")


def states(provider):
    return {machine.id: machine.state for machine in provider.machines()}


class ProviderSuite:
    @pytest.fixture(scope="class")
    @classmethod
    def address(cls):
        """The address of a head with the token in RAY_AUTH_TOKEN."""
        cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0})
        yield cluster.address
        cluster.shutdown()

    @pytest.fixture
    def cluster_file(self):
        """A cluster's YAML as a dict, with room for two machines of the type "worker"."""
        raise NotImplementedError

    @pytest.fixture
    def connect(self, cluster_file, address):
        """A function that makes a provider. What any of them launches ends with the test."""
        made = []

        def connect(**changes):
            config = parse_config({**cluster_file, **changes})
            made.append(provider_class(config.provider["type"])(config, address))
            return made[-1]

        yield connect
        for provider in made:
            for machine in provider.machines():
                provider.terminate(machine.id)

    def test_machines_launched_at_once_join_as_their_type_and_are_given_back(
        self, connect, address
    ):
        provider, ids = connect(), [new_machine_id(), new_machine_id()]
        assert provider.machines() == []
        with ThreadPoolExecutor() as pool:
            list(pool.map(provider.launch, ids, ["worker"] * 2))
        assert {m.id: m.node_type for m in provider.machines()} == dict.fromkeys(ids, "worker")
        first, second = (node_of(address, machine_id) for machine_id in ids)
        assert as_floats(first.resources.items()).items() >= WORKER["resources"].items()
        assert first.labels.items() >= {"zone": "a", TYPE_LABEL: "worker"}.items()
        assert not first.is_head
        wait_until(lambda: states(provider) == dict.fromkeys(ids, "running"), "both are running")

        token = os.environ["RAY_AUTH_TOKEN"]
        for process in psutil.process_iter(["cmdline"]):
            assert not any(token in word for word in process.info["cmdline"] or ())

        provider.terminate(ids[0])
        wait_for_exit(first.pid)
        wait_until(lambda: states(provider) == {ids[1]: "running"}, "only the other is listed")
        assert is_running(second.pid)
        provider.terminate(ids[0])

    def test_a_machine_belongs_to_its_cluster_and_not_to_the_instance_that_launched_it(
        self, connect, address, cluster_file
    ):
        machine_id = new_machine_id()
        connect().launch(machine_id, "worker")
        node = node_of(address, machine_id)

        stranger = connect(cluster_name=cluster_file["cluster_name"] + "-2")
        assert stranger.machines() == []
        stranger.terminate(machine_id)

        heir = connect()
        wait_until(lambda: states(heir) == {machine_id: "running"}, "a new instance lists it")
        assert is_running(node.pid)
        heir.terminate(machine_id)
        wait_for_exit(node.pid)
        wait_until(lambda: not heir.machines(), "it is no longer listed")

    def test_a_machine_whose_node_has_crashed_can_be_replaced(self, connect, address):
        provider, crashed, fresh = connect(), new_machine_id(), new_machine_id()
        provider.launch(crashed, "worker")
        kill(node_of(address, crashed).pid)
        provider.terminate(crashed)
        provider.launch(fresh, "worker")
        node_of(address, fresh)
        wait_until(lambda: states(provider) == {fresh: "running"}, "only the new one is listed")

    def test_an_unknown_key_of_the_provider_is_named(self, cluster_file):
        with pytest.raises(ValueError, match="no_such_key"):
            parse_config(
                {**cluster_file, "provider": cluster_file["provider"] | {"no_such_key": 1}}
            )

    def test_a_checked_config_passes_again_unchanged(self, cluster_file):
        config = parse_config(cluster_file)
        assert parse_config(msgspec.to_builtins(config)) == config
