"""`fake_multinode`: each machine is a node's process beside the head, for tests and trials.

They end with the head's node, and their records and files are in its folder, so they outlive an
autoscaler and nothing else.
"""

import contextlib
import functools
import os
import shutil
import socket
from pathlib import Path

import msgspec

from skate import system
from skate.api import discovery
from skate.api.node_settings import describe_node
from skate.autoscaler.config import ClusterConfig, Section
from skate.autoscaler.providers.base import LaunchError, Machine, Provider
from skate.runtime import launch
from skate.typed_input import convert
from skate.wire.messages import ConfigureNode
from skate.wire.records import NodeInfo

_STORE_BYTES = 150 * 2**20


class _Settings(Section):
    type: str
    # Ray's, which change nothing here.
    use_node_id_as_ip: bool = True
    disable_node_updaters: bool = True
    disable_launch_config_check: bool = True
    launch_multiple: bool = True
    head_node_id: str = ""


class _Record(msgspec.Struct):
    node_type: str
    pid: int
    birth: str

    def is_alive(self) -> bool:
        return bool(self.birth) and system.birth_of(self.pid) == self.birth


class ProcessProvider(Provider):
    poll_seconds = 0.2

    @classmethod
    def prepare(cls, config: ClusterConfig) -> ClusterConfig:
        convert(config.provider, _Settings, "provider")
        for spec in config.available_node_types.values():
            # Or each would claim the whole machine's.
            spec.resources = {"CPU": 0, "GPU": 0, **spec.resources}
        return config

    def machines(self) -> list[Machine]:
        machines = []
        for path in self._folder().glob("*.json"):
            if record := self._read(path.stem):
                name = f"pid {record.pid}"
                if record.is_alive():
                    machines.append(Machine(path.stem, record.node_type, name=name))
                else:
                    note = "its process ended"
                    machines.append(Machine(path.stem, record.node_type, "ended", note, name))
        return machines

    def launch(self, machine_id: str, node_type: str) -> None:
        head = self._head()
        files = self._folder() / machine_id
        files.mkdir(0o700, parents=True)
        resources = dict(self.config.available_node_types[node_type].resources)
        node = describe_node(
            num_cpus=int(resources.pop("CPU")),
            num_gpus=int(resources.pop("GPU")),
            memory=resources.pop("memory", None),
            object_store_memory=resources.pop("object_store_memory", _STORE_BYTES),
            resources=resources,
            labels=self.node_labels(machine_id, node_type),
            ip=head.ip,
            temp_dir=head.temp_dir,
            spill_dir=str(files),
            is_head=False,
        )
        pid = launch.start_node(ConfigureNode(node, self.address, head.pid), str(files / "log")).pid
        draft = files / "record"
        draft.write_bytes(msgspec.json.encode(_Record(node_type, pid, system.birth_of(pid))))
        draft.rename(files.with_suffix(".json"))

    def terminate(self, machine_id: str) -> None:
        if record := self._read(machine_id):
            with contextlib.suppress(OSError):  # The pid is nobody's, or now a thread's.
                watch = system.watch_exit(record.pid)
                try:
                    # Checked after the watch is open, so that the pid cannot change hands.
                    if record.is_alive():
                        discovery.end_processes([watch], discovery.GRACE_SECONDS)
                    system.reap_watched(watch)
                finally:
                    os.close(watch)
        (self._folder() / f"{machine_id}.json").unlink(missing_ok=True)
        shutil.rmtree(self._folder() / machine_id, ignore_errors=True)

    def _read(self, machine_id: str) -> _Record | None:
        try:
            content = (self._folder() / f"{machine_id}.json").read_bytes()
        except FileNotFoundError:
            return None
        return msgspec.json.decode(content, type=_Record)

    def _folder(self) -> Path:
        return Path(self._head().spill_dir, f"machines-{self.config.cluster_name}")

    def _head(self) -> NodeInfo:
        if not system.birth_of(self._last_head.pid):
            del self._last_head
        return self._last_head

    @functools.cached_property
    def _last_head(self) -> NodeInfo:
        for node in reversed(launch.read_load(self.address).nodes):
            if node.info.is_head and not node.info.death:
                if node.info.hostname != socket.gethostname():
                    raise LaunchError("fake_multinode works only on the head's own machine")
                return node.info
        raise LaunchError("the head's node is not running")
