"""`external`: the class that `provider.module` names, a `Provider` or else Ray's `NodeProvider`."""

import copy
import pkgutil
import time
from collections.abc import Iterator
from typing import Final

import msgspec

from skate import alias
from skate.autoscaler import tags
from skate.autoscaler.config import ClusterConfig
from skate.autoscaler.node_provider import NodeProvider
from skate.autoscaler.providers.base import LaunchError, Machine, Provider
from skate.typed_input import convert

_MACHINE_TAG: Final = "skate-machine"
_BOOT_SECONDS: Final = 900.0


class ExternalProvider(Provider):
    def __init__(self, config: ClusterConfig, address: str) -> None:
        super().__init__(config, address)
        named = _named_class(config)
        self._inner = (
            named(config, address)
            if issubclass(named, Provider)
            else _Adapter(named, config, address)
        )
        self.poll_seconds = self._inner.poll_seconds

    @classmethod
    def prepare(cls, config: ClusterConfig) -> ClusterConfig:
        named = _named_class(config)
        if issubclass(named, Provider):
            return named.prepare(config)
        sets_up = not config.provider.get("disable_node_updaters")
        for method in ("post_process", *(["get_command_runner"] if sets_up else [])):
            if hasattr(named, method):
                raise ValueError(f"{named.__name__} has {method}, which skate does not support")
        return config

    def machines(self) -> list[Machine]:
        return self._inner.machines()

    def launch(self, machine_id: str, node_type: str) -> None:
        self._inner.launch(machine_id, node_type)

    def terminate(self, machine_id: str) -> None:
        self._inner.terminate(machine_id)


def _named_class(config: ClusterConfig) -> type[Provider] | type[NodeProvider]:
    name = convert(config.provider.get("module", ""), str, "provider.module")
    if not name:
        raise ValueError("provider.module is missing; name your class, as in package.module.Class")
    alias.install()  # Its module may import `ray.autoscaler`.
    try:
        named = pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"provider.module: cannot import {name}: {error}") from None
    if not (isinstance(named, type) and issubclass(named, Provider | NodeProvider)):
        raise ValueError(f"provider.module: {name} is not a subclass of Provider or NodeProvider")
    if missing := sorted(getattr(named, "__abstractmethods__", ())):
        raise ValueError(f"provider.module: {name} lacks {', '.join(missing)}")
    return named


class _Adapter(Provider):
    """A `NodeProvider` makes a bare machine, which is then set up over SSH.

    With `disable_node_updaters`, it starts the node too.
    """

    # As often as Ray asks, since a cloud may limit the rate.
    poll_seconds = 5.0

    def __init__(self, named: type[NodeProvider], config: ClusterConfig, address: str) -> None:
        data = named.bootstrap_config(copy.deepcopy(msgspec.to_builtins(config)))
        data = named.fillout_available_node_types_resources(data)
        super().__init__(convert(data, ClusterConfig, f"The config of {named.__name__}"), address)
        self._nodes = named(self.config.provider, config.cluster_name)
        self._starts_nodes = bool(self.config.provider.get("disable_node_updaters"))

    def machines(self) -> list[Machine]:
        nodes, machines = self._nodes, []
        for name, found in self._ours():
            is_running = nodes.is_running(name)
            machines.append(
                Machine(
                    found[_MACHINE_TAG],
                    found[tags.TAG_RAY_USER_NODE_TYPE],
                    "running" if is_running else "pending",
                    name=str(name),
                    ip=(is_running and self._starts_nodes and nodes.internal_ip(name)) or "",
                )
            )
        if not nodes.safe_to_scale():
            raise LaunchError("the provider says that it is not safe to scale")
        return machines

    def launch(self, machine_id: str, node_type: str) -> None:
        config, nodes = self.config, self._nodes
        spec = copy.deepcopy(config.available_node_types[node_type])
        given = {
            tags.TAG_RAY_CLUSTER_NAME: config.cluster_name,
            tags.TAG_RAY_NODE_NAME: f"ray-{config.cluster_name}-worker",
            tags.TAG_RAY_NODE_KIND: tags.NODE_KIND_WORKER,
            tags.TAG_RAY_NODE_STATUS: tags.STATUS_UNINITIALIZED,
            tags.TAG_RAY_USER_NODE_TYPE: node_type,
            _MACHINE_TAG: machine_id,
        }
        labels = self.node_labels(machine_id, node_type)
        nodes.create_node_with_resources_and_labels(
            spec.node_config, given, 1, spec.resources, labels
        )
        name = self._await_machine(machine_id)
        if not self._starts_nodes:
            from skate.autoscaler.providers.ssh import set_up_worker

            environment = self.node_environment(machine_id, node_type)
            set_up_worker(config, nodes.internal_ip(name), node_type, self.address, environment)
            nodes.set_node_tags(name, {tags.TAG_RAY_NODE_STATUS: tags.STATUS_UP_TO_DATE})

    def terminate(self, machine_id: str) -> None:
        if names := self._names_of(machine_id):
            self._nodes.terminate_nodes(names)

    def _await_machine(self, machine_id: str) -> str:
        deadline, was_listed = time.monotonic() + _BOOT_SECONDS, False
        while time.monotonic() < deadline:
            if names := self._names_of(machine_id):
                [name, *_], was_listed = names, True
                if self._starts_nodes or (
                    self._nodes.is_running(name) and self._nodes.internal_ip(name)
                ):
                    return name
            elif was_listed:
                raise LaunchError("the machine was terminated before it ran")
            time.sleep(self.poll_seconds)
        state = "running" if was_listed else "listed with the tags that it was given"
        raise LaunchError(f"after {_BOOT_SECONDS:g} s, the machine is not {state}")

    def _names_of(self, machine_id: str) -> list[str]:
        return [name for name, found in self._ours() if found[_MACHINE_TAG] == machine_id]

    def _ours(self) -> Iterator[tuple[str, dict[str, str]]]:
        """The tags are checked here, in case the class lists other clusters' machines too."""
        workers = {tags.TAG_RAY_NODE_KIND: tags.NODE_KIND_WORKER}
        for name in self._nodes.non_terminated_nodes(workers):
            found = self._nodes.node_tags(name)
            cluster = found.get(tags.TAG_RAY_CLUSTER_NAME, self.config.cluster_name)
            if _MACHINE_TAG in found and cluster == self.config.cluster_name:
                yield name, found
