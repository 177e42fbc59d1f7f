"""What the autoscaler needs from a system that hands out machines.

A machine runs one node. The autoscaler names it before it exists, and finds its node by the label
`MACHINE_LABEL`. What a provider knows must outlast its process: a new instance lists the machines
that an earlier one launched for the same cluster, and never sees or touches any other.
"""

import os
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Final, Literal

import msgspec

if TYPE_CHECKING:
    from skate.autoscaler.config import ClusterConfig

MACHINE_LABEL: Final = "skate.io/machine"
TYPE_LABEL: Final = "ray.io/node-group"


class LaunchError(RuntimeError):
    """A machine could not be had or set up. `skate status` shows the text."""


class Machine(msgspec.Struct, frozen=True):
    id: str
    node_type: str
    # A pending one waits its turn, for however long. A running one has a node, or soon will.
    state: Literal["pending", "running", "ended"] = "running"
    # What it waits for, or why it ended.
    note: str = ""
    # The provider's own word for it: a host, a job's number, a pod.
    name: str = ""
    # Only where the node may lack its label: it is then known by this address.
    ip: str = ""


class Provider(ABC):
    """Its methods may block, and are called from several threads at once."""

    # How often `machines` is called, besides after each launch and termination.
    poll_seconds: float = 1.0

    def __init__(self, config: "ClusterConfig", address: str) -> None:
        self.config = config
        # Where nodes join. It may be empty if nothing will be launched.
        self.address = address

    @classmethod
    def prepare(cls, config: "ClusterConfig") -> "ClusterConfig":
        """Check `provider` and each `node_config`, and fill in defaults.

        It raises ValueError, asks no service, and leaves its own result unchanged.
        """
        return config

    @abstractmethod
    def machines(self) -> list[Machine]:
        """List this cluster's workers. One that has ended may stay until it is terminated."""

    @abstractmethod
    def launch(self, machine_id: str, node_type: str) -> None:
        """Get a machine, and have it start a node with `node_environment` and the token.

        The machine is listed by the time that this returns. If it raises, `terminate` follows.
        """

    @abstractmethod
    def terminate(self, machine_id: str) -> None:
        """Stop a machine's node and give it back. An unknown id is no error."""

    def node_labels(self, machine_id: str, node_type: str) -> dict[str, str]:
        own = self.config.available_node_types[node_type].labels
        return {**own, TYPE_LABEL: node_type, MACHINE_LABEL: machine_id}

    def node_environment(self, machine_id: str, node_type: str) -> dict[str, str]:
        """Return the variables that make a plain `skate start` this machine's node."""
        resources = self.config.available_node_types[node_type].resources
        labels = self.node_labels(machine_id, node_type)
        return {
            "RAY_OVERRIDE_RESOURCES": msgspec.json.encode(resources).decode(),
            "RAY_OVERRIDE_LABELS": msgspec.json.encode(labels).decode(),
        }


def new_machine_id() -> str:
    """Return an id that is safe in a label, a host's name, a file's name and a command."""
    return f"m{os.urandom(5).hex()}"
