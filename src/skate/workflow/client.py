"""How a process finds its job's settings, and the manager for them."""

import hashlib
import importlib
import queue
import time
from typing import Any, Final

import msgspec

from skate.engine import NAME, kv, ray
from skate.workflow import context
from skate.workflow.context import Settings
from skate.workflow.exceptions import WorkflowError
from skate.workflow.storage.location import default_storage, is_postgres, normalized_storage

NAMESPACE: Final = "workflow"

# A manager that has answered stays for `_IDLE_SECONDS`, so for far less it needs no asking again.
_IDLE_SECONDS = 30.0
_TRUSTED_SECONDS = 5.0
_TRIES: Final = 100

# By this process's node, which tells one runtime from the next, and the manager's name.
_managers: dict[tuple[str, str], tuple[Any, float]] = {}


def _job() -> str:
    if not ray.is_initialized():
        ray.init(ignore_reinit_error=True)
    return ray.get_runtime_context().get_job_id()


def job_settings() -> Settings:
    job = _job()
    if stored := kv._internal_kv_get(f"settings:{job}", namespace=NAMESPACE):
        return msgspec.json.decode(stored, type=Settings)
    given = kv._internal_kv_get(f"storage:{job}", namespace=NAMESPACE)
    settings = Settings(normalized_storage(given.decode()) if given else default_storage())
    set_job_settings(settings)
    return settings


def set_job_settings(settings: Settings) -> None:
    kv._internal_kv_put(f"settings:{_job()}", msgspec.json.encode(settings), namespace=NAMESPACE)


def manager(settings: Settings | None = None) -> Any:
    settings = settings or (context.current.settings if context.current else job_settings())
    name = f"manager-{_job()}-{hashlib.sha256(msgspec.json.encode(settings)).hexdigest()[:16]}"
    key = ray.get_runtime_context().get_node_id(), name
    handle, trusted_until = _managers.get(key, (None, 0.0))
    for attempt in range(_TRIES):
        if (asked := time.monotonic()) < trusted_until:
            return handle
        handle = handle or _find_or_start(name, settings)
        try:
            if get(handle.stay.remote()):
                _managers[key] = handle, asked + _TRUSTED_SECONDS
                return handle
        except ray.exceptions.RayActorError:
            if attempt == _TRIES - 1:
                raise
        handle = None
        time.sleep(0.001 * attempt)
    raise WorkflowError("The workflow manager neither answers nor ends")


def _find_or_start(name: str, settings: Settings) -> Any:
    try:
        return ray.get_actor(name, NAMESPACE)
    except ValueError:
        from skate.workflow.manager import Manager

    strategy: Any = "DEFAULT"
    if not is_postgres(settings.storage):
        # The folder is on the machine where the job first used it.
        here = ray.get_runtime_context().get_node_id()
        kv._internal_kv_put(f"node:{name}", here, overwrite=False, namespace=NAMESPACE)
        node = (kv._internal_kv_get(f"node:{name}", namespace=NAMESPACE) or b"").decode()
        strategies = importlib.import_module(f"{NAME}.util.scheduling_strategies")
        strategy = strategies.NodeAffinitySchedulingStrategy(node, soft=False)
    actor_class = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=10)(Manager)
    return actor_class.options(
        name=name,
        namespace=NAMESPACE,
        lifetime="detached",
        get_if_exists=True,
        max_concurrency=1_000_000,
        scheduling_strategy=strategy,
    ).remote(settings, _IDLE_SECONDS)


def get(ref: "ray.ObjectRef[Any]") -> Any:
    """Return a manager's answer, or raise its error without the engine's wrapping."""
    try:
        return ray.get(ref)
    except ray.exceptions.RayTaskError as wrapped:
        error = wrapped.cause
        if not isinstance(error, WorkflowError | ValueError | ImportError | queue.Full):
            raise
    raise error from getattr(error, "step_error", None)
