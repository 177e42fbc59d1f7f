"""Which replica and which request the calling code belongs to."""

import contextvars
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from skate.serve.exceptions import RayServeException

if TYPE_CHECKING:
    from skate.serve.traffic.calls import Call


class DeploymentID(NamedTuple):
    name: str
    app_name: str


class ReplicaID(NamedTuple):
    unique_id: str
    deployment_id: DeploymentID


@dataclass
class ReplicaContext:
    replica_id: ReplicaID
    servable_object: Any = None

    @property
    def app_name(self) -> str:
        return self.replica_id.deployment_id.app_name

    @property
    def deployment(self) -> str:
        return self.replica_id.deployment_id.name

    @property
    def replica_tag(self) -> str:
        return self.replica_id.unique_id

    def labels(self) -> dict[str, str]:
        """Return what names the replica in logs and metrics."""
        names = {"application": self.app_name, "deployment": self.deployment}
        return {**names, "replica": self.replica_tag}


class RequestContext:
    __slots__ = ("children", "model_id", "replica", "request_id")

    def __init__(self, replica: ReplicaContext | None, request_id: str, model_id: str) -> None:
        self.replica = replica
        self.request_id = request_id
        self.model_id = model_id
        # The unfinished handle calls that it has made, which are cancelled with it.
        self.children: set[Call] = set()


request: contextvars.ContextVar[RequestContext | None] = contextvars.ContextVar(
    "serve_request", default=None
)
# For code outside a request. Local testing has several replicas in a process, and this the latest.
replica: ReplicaContext | None = None


def get_replica_context() -> ReplicaContext:
    current = request.get()
    if found := (current and current.replica) or replica:
        return found
    raise RayServeException("get_replica_context() can be called only inside a deployment")


def get_multiplexed_model_id() -> str:
    """Return the model that the current request asks for, or an empty string."""
    current = request.get()
    return current.model_id if current else ""
