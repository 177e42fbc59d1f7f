"""The state API's rows as Ray's own client loads them: only its keys, types and words."""

from collections.abc import Callable
from typing import Any, Final

from skate.state.rows import Row

_Fields = dict[str, Any]

_NO_TASK: Final = "ff" * 24
_REFERENCE_TYPES: Final = "ACTOR_HANDLE LOCAL_REFERENCE USED_BY_PENDING_TASK CAPTURED_IN_OBJECT"


def _task(row: _Fields) -> _Fields:
    times = ("creation_time_ms", "start_time_ms", "end_time_ms")
    return {
        "state": "FAILED" if row["state"] == "LOST" else row["state"],
        "parent_task_id": row["parent_task_id"] or _NO_TASK,
        **{key: row[key] and int(row[key]) for key in times},
    }


def _actor(row: _Fields) -> _Fields:
    cause = row["death_cause"]
    return {"death_cause": cause and {"actor_died_error_context": {"error_message": cause}}}


def _object(row: _Fields) -> _Fields:
    size, how = row["object_size"], row["reference_type"]
    return {
        "object_size": -1 if size is None else size,
        "task_status": "NIL" if size is None else "FINISHED",
        "reference_type": how if how in _REFERENCE_TYPES.split() else "PINNED_IN_MEMORY",
        "type": row["type"] or "WORKER",
        "pid": row["pid"] or 0,
        "attempt_number": 0,
        "call_site": "disabled",
    }


# For each resource, the keys that pass as they are, and what makes the others.
_SHAPES: Final[dict[str, tuple[str, Callable[[_Fields], _Fields]]]] = {
    "tasks": (
        "task_id attempt_number name job_id actor_id type func_or_class_name node_id worker_id "
        "worker_pid error_type error_message required_resources",
        _task,
    ),
    "actors": (
        "actor_id class_name state job_id name node_id pid ray_namespace is_detached num_restarts "
        "required_resources placement_group_id",
        _actor,
    ),
    "nodes": (
        "node_id node_ip is_head_node state state_message node_name resources_total labels",
        lambda _: {},
    ),
    "jobs": (
        "job_id submission_id type status entrypoint driver_info driver_node_id driver_exit_code "
        "message error_type start_time end_time metadata runtime_env",
        lambda _: {},
    ),
    "placement_groups": (
        "placement_group_id name creator_job_id state is_detached bundles",
        lambda _: {},
    ),
    "objects": ("object_id ip", _object),
    "workers": ("worker_id is_alive worker_type node_id ip pid", lambda _: {"exit_type": None}),
    "runtime_envs": (
        "runtime_env",
        lambda _: {"success": True, "creation_time_ms": None, "node_id": ""},
    ),
}


def as_rays(resource: str, rows: list[Row]) -> list[_Fields]:
    names, others = _SHAPES[resource]
    keys = names.split()
    return [{key: row[key] for key in keys} | others(row) for row in map(Row.asdict, rows)]
