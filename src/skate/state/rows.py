"""The rows of the state API, with Ray's keys. Ids are hex, and times milliseconds since 1970."""

from typing import Any, ClassVar

import msgspec


class Row(msgspec.Struct, gc=False):
    """Its first field is its id. It can be read like a dict too."""

    # What a table shows unless it is asked for detail.
    brief: ClassVar[str]

    def __getitem__(self, key: str) -> Any:
        if key not in self.__struct_fields__:
            raise KeyError(key)
        return getattr(self, key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self.__struct_fields__ else default

    def keys(self) -> tuple[str, ...]:
        return self.__struct_fields__

    def __contains__(self, key: str) -> bool:
        return key in self.__struct_fields__

    def asdict(self) -> dict[str, Any]:
        return msgspec.structs.asdict(self)


class TaskState(Row):
    brief = "task_id name state attempt_number job_id node_id worker_pid error_type"

    task_id: str
    attempt_number: int
    name: str
    state: str
    job_id: str
    actor_id: str | None
    type: str
    func_or_class_name: str
    parent_task_id: str | None
    node_id: str | None
    worker_id: str | None
    worker_pid: int | None
    error_type: str | None
    error_message: str | None
    retry_reasons: list[str]
    required_resources: dict[str, float]
    dependencies: list[str]
    creation_time_ms: float | None
    start_time_ms: float | None
    end_time_ms: float | None


class ActorState(Row):
    brief = "actor_id class_name state name job_id node_id pid num_restarts"

    actor_id: str
    class_name: str
    state: str
    job_id: str
    name: str
    node_id: str | None
    pid: int | None
    ray_namespace: str
    is_detached: bool
    num_restarts: int
    required_resources: dict[str, float]
    placement_group_id: str | None
    death_cause: str | None
    ended_on_purpose: bool
    start_time_ms: float | None
    end_time_ms: float | None


class NodeState(Row):
    brief = "node_id node_ip node_name is_head_node state state_message resources_total"

    node_id: str
    node_ip: str
    is_head_node: bool
    state: str
    state_message: str | None
    node_name: str
    resources_total: dict[str, float]
    resources_available: dict[str, float]
    labels: dict[str, str]


class JobState(Row):
    brief = "job_id submission_id type status error_type entrypoint"

    job_id: str | None
    submission_id: str | None
    type: str
    status: str
    entrypoint: str
    driver_info: dict[str, str] | None = None
    driver_node_id: str | None = None
    driver_exit_code: int | None = None
    message: str | None = None
    error_type: str | None = None
    start_time: int | None = None
    end_time: int | None = None
    metadata: dict[str, str] | None = None
    runtime_env: dict[str, Any] | None = None


class PlacementGroupState(Row):
    brief = "placement_group_id name state strategy creator_job_id"

    placement_group_id: str
    name: str
    creator_job_id: str
    state: str
    strategy: str
    is_detached: bool
    bundles: list[dict[str, Any]]


class ObjectState(Row):
    brief = "object_id object_size task_status reference_type type pid ip"

    object_id: str
    object_size: int | None
    task_status: str
    reference_type: str
    type: str | None
    pid: int | None
    ip: str
    node_id: str
    actor_id: str | None
    # The objects that contain it, or the tasks that take it.
    contained_in: list[str]
    # The variables that lead to it; found only when one object is asked about.
    variables: list[str]


class WorkerState(Row):
    brief = "worker_id worker_type node_id pid job_id actor_id task_id memory_bytes"

    worker_id: str
    is_alive: bool
    worker_type: str
    node_id: str
    ip: str
    pid: int
    job_id: str
    actor_id: str | None
    task_id: str | None
    memory_bytes: int


class RuntimeEnvState(Row):
    brief = "job_id runtime_env"

    job_id: str
    runtime_env: dict[str, Any]


ROWS: dict[str, type[Row]] = {
    "tasks": TaskState,
    "actors": ActorState,
    "nodes": NodeState,
    "jobs": JobState,
    "placement_groups": PlacementGroupState,
    "objects": ObjectState,
    "workers": WorkerState,
    "runtime_envs": RuntimeEnvState,
}


def milliseconds(seconds: float) -> float | None:
    return round(seconds * 1000, 3) or None
