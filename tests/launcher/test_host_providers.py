"""The providers' shared suite, on a real sshd and a real Slurm."""

import os
import time

import pytest
from autoscaler.provider_suite import WORKER, ProviderSuite, node_of, states
from machine_room import MachineRoom, ip
from support import kill, wait_until

from skate.autoscaler.providers import LaunchError
from skate.autoscaler.providers.base import new_machine_id
from skate.autoscaler.providers.ssh import set_up_worker
from skate.autoscaler.remote.hosts import SshHost
from skate.autoscaler.remote.installation import Installation

pytestmark = pytest.mark.slow


class OnHosts(ProviderSuite):
    @pytest.fixture(scope="class")
    @classmethod
    def room(cls, tmp_path_factory):
        with MachineRoom.built(tmp_path_factory.mktemp("room")) as room:
            cls.start_services(room)
            with room.visit(1):
                yield room

    @pytest.fixture(scope="class")
    @classmethod
    def address(cls, room):
        head = ["--head", f"--node-ip-address={ip(1)}", "--num-cpus=0", "--include-dashboard=false"]
        room.skate("start", *head, host=1, RAY_AUTH_TOKEN=os.environ["RAY_AUTH_TOKEN"])
        return f"{ip(1)}:6379"


class TestSsh(OnHosts):
    @staticmethod
    def start_services(room):
        room.start_sshd(2, 3)

    @pytest.fixture
    def cluster_file(self, room):
        return {
            "cluster_name": "hosts",
            "provider": {"type": "local", "head_ip": ip(1), "worker_ips": [ip(2), ip(3)]},
            "auth": {"ssh_private_key": str(room.key)},
            "available_node_types": {"worker": WORKER},
        }

    def test_host_out_of_reach_is_named_and_does_not_keep_the_next_unused(
        self, connect, cluster_file, address
    ):
        provider = connect(provider=cluster_file["provider"] | {"worker_ips": [ip(4), ip(2)]})
        with pytest.raises(LaunchError, match=f"(?s)On {ip(4)}, logging in.*refused"):
            provider.launch("m1", "worker")
        assert provider.machines() == []
        provider.launch("m2", "worker")
        assert node_of(address, "m2").ip == ip(2)

    def test_host_that_cannot_be_given_back_counts_as_ended_until_it_can(self, connect, room):
        provider = connect()
        provider.launch("m4", "worker")
        room.key.rename(away := room.folder / "away")
        with pytest.raises(RuntimeError, match="Permission denied"):
            provider.terminate("m4")
        assert states(provider) == {"m4": "ended"}
        away.rename(room.key)
        provider.terminate("m4")
        room.wait_until_clean(2, 3)

    def test_changed_host_key_is_refused_unless_the_machine_is_new(self, connect, room, address):
        provider, other_key = connect(), room.key.with_name(f"{room.key.name}.pub").read_text()
        known = room.write("known_hosts", f"{ip(2)} {other_key}", host=1)
        with pytest.raises(LaunchError, match="Host key verification failed"):
            provider.launch("m5", "worker")
        environment = provider.node_environment("m6", "worker")
        set_up_worker(provider.config, ip(2), "worker", address, environment)
        assert node_of(address, "m6").ip == ip(2)
        known.unlink()
        Installation(
            SshHost(ip(2), provider.config.auth), provider.config, f"worker-{ip(2)}"
        ).remove()

    def test_start_commands_that_start_no_node_are_an_error(self, connect):
        with pytest.raises(LaunchError, match="never ran `ray start`"):
            connect(worker_start_ray_commands=["true"]).launch("m3", "worker")


class TestSlurm(OnHosts):
    @staticmethod
    def start_services(room):
        room.start_slurm()

    @pytest.fixture
    def cluster_file(self):
        return {
            "cluster_name": "jobs",
            "provider": {"type": "slurm"},
            "available_node_types": {"worker": {**WORKER, "node_config": {"time": "5"}}},
        }

    def test_job_is_pending_in_the_queue_and_ended_if_somebody_cancels_it(self, connect, room):
        provider = connect(available_node_types={"held": {**WORKER, "node_config": {"hold": True}}})
        provider.launch("m1", "held")
        [machine] = provider.machines()
        assert (machine.state, machine.note[:7]) == ("pending", "JobHeld")
        room.slurm("scancel", machine.name.removeprefix("job "))
        wait_until(lambda: states(provider) == {"m1": "ended"}, "it has ended")

    @pytest.mark.parametrize("delay", [0, 0.1, 0.3])
    def test_job_that_is_cancelled_while_it_cleans_up_leaves_nothing(
        self, connect, room, address, delay
    ):
        provider, machine_id, before = connect(), new_machine_id(), set(room.temp(1).iterdir())
        provider.launch(machine_id, "worker")
        kill(node_of(address, machine_id).pid)
        time.sleep(delay)
        provider.terminate(machine_id)
        assert set(room.temp(1).iterdir()) == before
