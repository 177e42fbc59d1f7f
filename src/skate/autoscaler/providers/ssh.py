"""`local`: a fixed list of hosts that the head reaches with `ssh`, each lent to one node at a time.

Hosts are never started or stopped. Giving one back ends what we started there, and removes our
folder.
"""

import os
import threading
import time
from typing import Final

import msgspec

from skate.autoscaler.config import ClusterConfig, NodeType
from skate.autoscaler.providers.base import LaunchError, Machine, Provider
from skate.autoscaler.remote import mounts, workers
from skate.autoscaler.remote.hosts import CommandError, SshHost
from skate.autoscaler.remote.installation import Installation, contents
from skate.typed_input import convert

# Ray's name for the type that it makes up, since its files for this provider have none.
ONLY_TYPE: Final = "local.cluster.node"
_BOOT_SECONDS: Final = 300
# Not an instance's own, since a changed file brings a new one while the old is at work.
_choosing: Final = threading.Lock()


class _Settings(workers.Settings, kw_only=True):
    head_ip: str
    worker_ips: list[str] | None
    # Reach the head at `head_ip`, though there is an `external_head_ip`.
    use_internal_ips: bool = False
    # Ray's, which changes nothing for hosts.
    cache_stopped_nodes: bool = True

    def hosts(self) -> list[str]:
        return self.worker_ips or []


class SshProvider(Provider):
    def __init__(self, config: ClusterConfig, address: str) -> None:
        super().__init__(config, address)
        self._records = workers.Records(config)
        self._last_tried: dict[str, float] = {}

    @classmethod
    def prepare(cls, config: ClusterConfig) -> ClusterConfig:
        if "coordinator_address" in config.provider:
            raise ValueError("provider.coordinator_address is not supported; list the worker_ips")
        settings = convert(config.provider, _Settings, "provider")
        hosts = settings.hosts()
        workers.check_host("provider.head_ip", settings.head_ip)
        for host in hosts:
            workers.check_host("provider.worker_ips", host)
        if len({settings.head_ip, *hosts}) <= len(hosts):
            raise ValueError("provider: a host is listed twice in head_ip and worker_ips")
        most = len(hosts) if config.max_workers is None else min(config.max_workers, len(hosts))
        if not config.available_node_types:
            least = most if config.min_workers is None else min(config.min_workers, len(hosts))
            config.available_node_types[ONLY_TYPE] = NodeType(min_workers=least, max_workers=most)
            config.head_node_type, config.min_workers = ONLY_TYPE, None
        config.max_workers = most
        for name, spec in config.available_node_types.items():
            if spec.node_config:
                raise ValueError(f"available_node_types.{name}.node_config must be empty for hosts")
        return config

    def machines(self) -> list[Machine]:
        return [
            Machine(key, r.node_type, "ended" if r.trouble else "running", r.trouble, r.host)
            for key, r in self._records.read().items()
        ]

    def launch(self, machine_id: str, node_type: str) -> None:
        with SshHost(self._take_host(machine_id, node_type), self.config.auth) as host:
            try:
                host.do("true", "logging in")
            except CommandError as error:
                self._records.remove(machine_id)  # There is nothing to undo, nor a way to.
                raise LaunchError(str(error)) from None
            environment = self.node_environment(machine_id, node_type)
            _set_up(self.config, host, machine_id, node_type, self.address, environment)

    def terminate(self, machine_id: str) -> None:
        if record := self._records.read().get(machine_id):
            try:
                Installation(
                    SshHost(record.host, self.config.auth), self.config, machine_id
                ).remove()
            except CommandError as error:
                # It stays taken, but a spare host may now stand in for it.
                self._records.add(machine_id, msgspec.structs.replace(record, trouble=str(error)))
                raise
            self._records.remove(machine_id)

    def _take_host(self, machine_id: str, node_type: str) -> str:
        with _choosing:
            taken = {record.host for record in self._records.read().values()}
            hosts = msgspec.convert(self.config.provider, _Settings).hosts()
            if not (free := [host for host in hosts if host not in taken]):
                raise LaunchError("every host in provider.worker_ips is taken")
            # In turn, so that a broken host cannot keep the others unused.
            host = min(free, key=lambda host: self._last_tried.get(host, 0))
            self._last_tried[host] = time.monotonic()
            self._records.add(machine_id, workers.Record(node_type, host))
            return host


def set_up_worker(
    config: ClusterConfig, host: str, node_type: str, address: str, environment: dict[str, str]
) -> None:
    """Start a node on a machine that somebody else has just made, and will destroy."""
    deadline = time.monotonic() + _BOOT_SECONDS
    with SshHost(host, config.auth, is_new=True) as machine:
        while True:
            try:
                machine.do("true", "logging in")
                break
            except CommandError as error:
                if time.monotonic() > deadline:
                    raise LaunchError(str(error)) from None
                time.sleep(1)
        _set_up(config, machine, f"worker-{host}", node_type, address, environment)


def _set_up(
    config: ClusterConfig,
    host: SshHost,
    member: str,
    node_type: str,
    address: str,
    environment: dict[str, str],
) -> None:
    synced = mounts.as_on_head(config.cluster_synced_files)
    # As in Ray, one that the head's set-up did not make is no error.
    present = {
        key: path for key, path in synced.items() if os.path.exists(os.path.expanduser(path))
    }
    installation = Installation(host, config, member)
    try:
        installation.install(contents(config))
        mounts.send(msgspec.structs.replace(config, file_mounts=config.file_mounts | present), host)
        commands = workers.commands_of(config, node_type)
        installation.run(commands, workers.variables_of(address) | environment)
        installation.check_started()
    except (CommandError, ValueError) as error:
        raise LaunchError(str(error)) from None
