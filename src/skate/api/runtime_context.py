"""Where the calling code is running."""

from typing import Any

from skate.api import session
from skate.api.actor_handle import ActorHandle, weak_token
from skate.api.environments import RuntimeEnv, describe
from skate.compat import Worker, global_worker
from skate.runtime import current
from skate.wire.ids import ActorID, JobID, NodeID, PlacementGroupID, TaskID, WorkerID
from skate.wire.packets import Spec
from skate.wire.records import ActorSpec
from skate.wire.shapes import as_floats


def _running() -> Spec | None:
    return (current.call.get() or current.executor.latest) if current.executor else None


def _actor() -> ActorSpec | None:
    return current.executor.actor if current.executor else None


class RuntimeContext:
    """Facts about the job, node, process, actor and task. Ids that do not apply are None."""

    @property
    def job_id(self) -> JobID:
        return JobID.from_int(session.core().job.id)

    @property
    def node_id(self) -> NodeID:
        return NodeID.from_hex(self.get_node_id())

    @property
    def task_id(self) -> TaskID | None:
        spec = _running()
        return TaskID.of(spec.task or spec.ticket, session.core().session) if spec else None

    @property
    def actor_id(self) -> ActorID | None:
        actor = _actor()
        return ActorID.of(actor.id, session.core().session) if actor else None

    @property
    def namespace(self) -> str:
        return session.core().job.namespace

    @property
    def worker(self) -> Worker:
        return global_worker

    @property
    def gcs_address(self) -> str:
        return session.core().address or "local"

    @property
    def runtime_env(self) -> RuntimeEnv:
        return describe(session.core().env)

    @property
    def current_actor(self) -> ActorHandle[Any]:
        if (actor := _actor()) is None:
            raise RuntimeError("current_actor is available only inside an actor")
        return ActorHandle(weak_token(actor.id), actor.interface)

    @property
    def was_current_actor_reconstructed(self) -> bool:
        return bool(current.executor and current.executor.restarts)

    def get(self) -> dict[str, Any]:
        names = ("job_id", "node_id", "namespace", "task_id", "actor_id")
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def get_job_id(self) -> str:
        return self.job_id.hex()

    def get_node_id(self) -> str:
        return session.core().node.id

    def get_worker_id(self) -> str:
        core = session.core()
        return WorkerID.of(core.process, core.session).hex()

    def get_task_id(self) -> str | None:
        return task.hex() if (task := self.task_id) else None

    def get_task_name(self) -> str | None:
        spec = _running()
        return current.executor.name_of(spec) if spec and current.executor else None

    def get_task_function_name(self) -> str | None:
        """Return the name of the running function or method, with its module's."""
        spec, executor = _running(), current.executor
        if not spec or not executor:
            return None
        key = executor.actor.class_key if executor.actor else spec.target
        assert isinstance(key, int)
        return f"{executor.function(key).__module__}.{executor.function_name_of(spec)}"

    def get_actor_id(self) -> str | None:
        return actor.hex() if (actor := self.actor_id) else None

    def get_actor_name(self) -> str | None:
        return actor.name if (actor := _actor()) else None

    def get_placement_group_id(self) -> str | None:
        return (current.executor.shape.group or None) if current.executor else None

    @property
    def current_placement_group_id(self) -> PlacementGroupID:
        group = self.get_placement_group_id()
        return PlacementGroupID.from_hex(group) if group else PlacementGroupID.nil()

    @property
    def should_capture_child_tasks_in_placement_group(self) -> bool:
        return bool(current.executor and current.executor.shape.capture)

    def get_assigned_resources(self) -> dict[str, float]:
        if current.executor is None:
            raise RuntimeError("Resources are assigned to tasks and actors, not to a driver")
        return as_floats(current.executor.shape.resources)

    def get_accelerator_ids(self) -> dict[str, list[str]]:
        devices = current.executor.devices if current.executor else ()
        return {"GPU": [session.core().node.devices[index] for index in devices]}

    def get_node_labels(self) -> dict[str, str]:
        return dict(session.core().node.labels)

    def get_temp_dir(self) -> str:
        return session.core().node.temp_dir

    def get_session_name(self) -> str:
        return f"session_{session.core().session[:8].hex()}"

    def get_runtime_env_string(self) -> str:
        return self.runtime_env.serialize()

    def is_canceled(self) -> bool:
        """Say whether the running call has been cancelled, for code that cannot be interrupted."""
        spec = _running()
        return bool(spec and current.executor and spec.ticket in current.executor.cancelled)


def get_runtime_context() -> RuntimeContext:
    session.core()
    return RuntimeContext()


def get_gpu_ids() -> list[int] | list[str]:
    """Return the GPUs of the running task or actor: indices, or CUDA_VISIBLE_DEVICES' own names."""
    names = get_runtime_context().get_accelerator_ids()["GPU"]
    return names if session.core().node.devices_inherited else [int(name) for name in names]
