"""A user's classes, one of each kind. Each keeps its machines as files in `provider.folder`."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from ray.autoscaler.node_launch_exception import NodeLaunchException
from ray.autoscaler.node_provider import NodeProvider

from skate.autoscaler.providers import Machine, Provider


def start_node(path, facts, address, variables):
    command = [sys.executable, "-m", "skate", "start", "--block", f"--address={address}"]
    process = subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.DEVNULL)
    path.with_suffix(".draft").write_text(json.dumps({**facts, "pid": process.pid}))
    path.with_suffix(".draft").rename(path)


def stop_node(path):
    if path.exists():
        os.kill(json.loads(path.read_text())["pid"], signal.SIGTERM)
        path.unlink()


class Native(Provider):
    poll_seconds = 0.1

    def __init__(self, config, address):
        super().__init__(config, address)
        self.folder = Path(config.provider["folder"], config.cluster_name)
        self.folder.mkdir(exist_ok=True)

    @classmethod
    def prepare(cls, config):
        if unknown := config.provider.keys() - {"type", "module", "folder"}:
            raise ValueError(f"provider has {unknown}")
        return config

    def machines(self):
        paths = [self.folder / name for name in os.listdir(self.folder) if name.endswith(".json")]
        return [Machine(path.stem, json.loads(path.read_text())["type"]) for path in paths]

    def launch(self, machine_id, node_type):
        variables = self.node_environment(machine_id, node_type)
        start_node(self.folder / f"{machine_id}.json", {"type": node_type}, self.address, variables)

    def terminate(self, machine_id):
        stop_node(self.folder / f"{machine_id}.json")


class WrittenForRay(NodeProvider):
    """It lists every cluster's machines, which a careless one might."""

    def __init__(self, provider_config, cluster_name):
        super().__init__(provider_config, cluster_name)
        self.folder = Path(provider_config["folder"])

    def non_terminated_nodes(self, tag_filters):
        names = [path.name for path in self.folder.glob("*.json")]
        return [name for name in names if tag_filters.items() <= self.node_tags(name).items()]

    def node_tags(self, node_id):
        return json.loads((self.folder / node_id).read_text())["tags"]

    def is_running(self, node_id):
        return True

    def internal_ip(self, node_id):
        return "127.0.0.1"

    def create_node_with_resources_and_labels(self, node_config, tags, count, resources, labels):
        if node_config.get("sold_out"):
            raise NodeLaunchException("Capacity", "none left", None)
        variables = {
            "RAY_OVERRIDE_RESOURCES": json.dumps(resources),
            "RAY_OVERRIDE_LABELS": json.dumps(labels),
        }
        for _ in range(count):
            path = self.folder / f"{os.urandom(4).hex()}.json"
            start_node(path, {"tags": tags}, self.provider_config["head"], variables)

    def terminate_node(self, node_id):
        stop_node(self.folder / node_id)


class BareMachines(WrittenForRay):
    """As a cloud does, it gives a machine with nothing on it."""

    def create_node_with_resources_and_labels(self, node_config, tags, count, resources, labels):
        self.set_node_tags("host.json", tags)

    def set_node_tags(self, node_id, tags):
        path = self.folder / node_id
        earlier = self.node_tags(node_id) if path.exists() else {}
        path.write_text(json.dumps({"tags": earlier | tags}))

    def internal_ip(self, node_id):
        return self.provider_config["host"]

    def terminate_node(self, node_id):
        (self.folder / node_id).unlink()


class WithItsOwnRunner(WrittenForRay):
    def get_command_runner(self):
        pass
