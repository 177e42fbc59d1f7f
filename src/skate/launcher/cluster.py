"""Brings a cluster's head up and down. The head's autoscaler launches the workers."""

import contextlib
import hashlib
import os
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Final

import msgspec

from skate.autoscaler.config import ClusterConfig
from skate.autoscaler.remote import mounts
from skate.autoscaler.remote.hosts import CommandError, Host, SshHost
from skate.autoscaler.remote.installation import Installation, contents
from skate.autoscaler.remote.workers import head_member
from skate.extras import import_from_extra
from skate.wire.tcp import is_loopback

_OTHER_WAYS: Final = {
    "kubernetes": "apply the manifests in deploy/kubernetes, and use kubectl",
    "external": "run `skate start --head --autoscaling-config FILE` on a machine of your own",
}
# A running autoscaler follows changes to these.
_LIVE_KEYS: Final = (
    *("min_workers", "max_workers", "upscaling_speed", "idle_timeout_minutes", "idle_timeout_s"),
    *("priority", "no_restart"),
)


class Cluster:
    def __init__(self, config: ClusterConfig) -> None:
        self.config = config
        self._kind = kind = config.provider["type"]
        if kind in _OTHER_WAYS:
            raise ValueError(f"This command does not manage a head for {kind}: {_OTHER_WAYS[kind]}")
        if (key := config.auth.ssh_private_key) and not os.path.isfile(os.path.expanduser(key)):
            raise ValueError(f"auth.ssh_private_key: {key} does not exist")
        name = config.provider.get("external_head_ip")
        name = name or (config.provider["head_ip"] if kind == "local" else "")
        self.host = SshHost(name, config.auth) if name else Host()
        self.head = Installation(self.host, config, head_member(config))
        self.title = f"the cluster {config.cluster_name} on {self.host.name}"

    def address(self) -> str:
        """Return where the head listens, or nothing if it is not running."""
        return "".join(self.ask_head("address", "looking for the head"))

    def ask_head(self, function: str, what: str) -> list[str]:
        return self.host.ask(self.head.call(function), what).split()

    def require_head(self) -> None:
        if not self.head.exists():
            raise RuntimeError(f"Cannot find {self.title}; start it with `skate up`")

    def up(
        self, confirm: Callable[[str], None], restart_only: bool = False, no_restart: bool = False
    ) -> None:
        """Start the cluster, or bring it in line with its file, restarting it only if it must."""
        files = contents(self.config)
        fingerprint = self._fingerprint(files)
        is_running = bool(self.address())
        is_set_up = self._has(fingerprint)
        if is_running and is_set_up and not restart_only:
            self._send_config()
        elif is_running and (no_restart or self.config.no_restart) and not restart_only:
            self.send_mounts(to_workers=True)
            self._set_up()
            self._send_config()
            print("Running nodes keep their build and token, and workers their earlier set-up.")
        else:
            if is_running:
                confirm(f"Restart {self.title}? All that runs on it will end.")
            self._start(files, with_set_up=not restart_only)
            if is_set_up or not restart_only:
                self.head.put({"fingerprint": fingerprint.encode()})
        if any(spec.min_workers for spec in self.config.available_node_types.values()):
            print("Waiting for min_workers to join.", flush=True)
            self._await_workers()

    def down(self) -> None:
        self.host.follow(self.taking_down(), "giving back the workers", echo=True)

    def taking_down(self) -> str:
        """Return the script that ends it all. A worker out of reach is named, and fails it."""
        return f"{self._stopping()}\n{self.head.erasing()} && exit $released"

    def release_workers(self, keep_min: bool) -> None:
        script = self.head.call("release", *["keep"] * keep_min)
        self.host.follow(script, "giving back the workers", echo=True)

    def send_mounts(self, to_workers: bool) -> None:
        for host in self.hosts(to_workers):
            mounts.send(self.config, host)

    def hosts(self, with_workers: bool) -> Iterator[Host]:
        """Yield the head, and those workers that have disks of their own."""
        yield self.host
        if with_workers and self._kind == "local":
            assert isinstance(self.host, SshHost)
            for name in self.ask_head("worker_hosts", "listing the workers"):
                with SshHost(name, self.config.auth, through=self.host) as host:
                    yield host

    def _start(self, files: dict[str, bytes], with_set_up: bool) -> None:
        variables = self._head_variables()
        print(f"Setting up {self.title}.", flush=True)
        # A worker that is out of reach keeps its record, and the new autoscaler sees to it.
        self.host.follow(self._stopping(), "stopping the earlier head", echo=True)
        self.head.install(files)
        self._send_config()
        self.send_mounts(to_workers=False)
        if with_set_up:
            self._set_up()
        # Others use a login node too. But the user's own commands may count on Ray's port.
        any_port = self._kind != "local" and not self.config.worker_start_ray_commands
        default = ["ray start --head" + " --port=0" * any_port]
        self.head.run(self.config.head_start_ray_commands or default, variables, echo=True)
        self.head.check_started()
        if not self.address():
            raise CommandError(f"On {self.host.name}, the start commands left no head running")

    def _set_up(self) -> None:
        config = self.config
        spec = config.available_node_types.get(config.head_node_type)
        first = spec.initialization_commands if spec else None
        commands = [
            *(config.initialization_commands if first is None else first),
            *config.setup_commands,
            *config.head_setup_commands,
        ]
        self.head.run(commands, {}, echo=True)

    def _stopping(self) -> str:
        """The head goes first, or its autoscaler would replace the workers."""
        head = self.head
        return f"""
            {head.stopping()} || exit
            released=0
            if [ -d {head.path}/workers ]; then
                {head.call("release")} || released=$?
                {head.stopping()}
            fi
        """

    def _await_workers(self) -> None:
        try:
            self.host.follow(self.head.call("await_workers"), "waiting", echo=True)
        except CommandError:
            raise CommandError(
                "The head is up, but lacks workers. Its autoscaler tries on until `skate down`"
            ) from None

    def _head_variables(self) -> dict[str, str]:
        spec = self.config.available_node_types.get(self.config.head_node_type)
        resources, labels = (spec.resources, spec.labels) if spec else ({}, {})
        flags = [
            f"--node-ip-address={self._head_ip()}",
            "--autoscaling-config=$SKATE_FOLDER/cluster.yaml",
        ]
        if not spec:  # Then it takes no work, as a login node must not.
            flags += ["--num-cpus=0", "--num-gpus=0"]
        return {
            "SKATE_START_FLAGS": shlex.join(flags),
            "RAY_OVERRIDE_RESOURCES": msgspec.json.encode(resources).decode(),
            "RAY_OVERRIDE_LABELS": msgspec.json.encode(labels).decode(),
        }

    def _head_ip(self) -> str:
        if self._kind == "fake_multinode":
            return "127.0.0.1"
        if given := self.config.provider.get("head_ip"):
            return str(given)
        found = self.host.ask("hostname -i || true", "looking up its name").split()
        for word in found:
            with contextlib.suppress(ValueError):
                if not is_loopback(word) and "%" not in word:
                    return word
        raise ValueError(
            f"The name of {self.host.name} leads to no address that workers could reach; "
            "give one as provider.head_ip"
        )

    def _send_config(self) -> None:
        """Write the file as the head must read it: with its own paths, and no way in from afar."""
        auth, files = msgspec.structs.replace(self.config.auth, ssh_proxy_command=""), {}
        if auth.ssh_private_key and self.config.provider.get("worker_ips"):
            files["ssh_key"] = Path(auth.ssh_private_key).expanduser().read_bytes()
        auth.ssh_private_key = f"~/{self.head.folder}/ssh_key" if files else ""
        file_mounts = mounts.as_on_head(list(self.config.file_mounts))
        config = msgspec.structs.replace(self.config, auth=auth, file_mounts=file_mounts)
        text = import_from_extra("yaml", "default").safe_dump(msgspec.to_builtins(config))
        self.head.put({**files, "cluster.draft": text.encode()})
        self.host.ask(f"cd {self.head.path} && mv cluster.draft cluster.yaml", "writing a file")

    def _fingerprint(self, files: dict[str, bytes]) -> str:
        """Sum up all that takes a restart to change."""
        data = msgspec.to_builtins(self.config)
        for section in data, data["provider"], *data["available_node_types"].values():
            for key in _LIVE_KEYS:
                section.pop(key, None)
        everything = msgspec.msgpack.encode(
            [data, files, mounts.listing(self.config)], order="sorted"
        )
        return hashlib.sha256(everything).hexdigest()

    def _has(self, fingerprint: str) -> bool:
        script = f"cat {self.head.path}/fingerprint 2>/dev/null || true"
        return self.host.ask(script, "reading a file").endswith(fingerprint)
