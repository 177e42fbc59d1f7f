"""The server's handles on supervisors. The first use makes its process a driver."""

import os
from collections.abc import Callable
from typing import Any, Final

import skate
from skate.api.actor_handle import ActorHandle
from skate.exceptions import RaySystemError, RuntimeEnvSetupError
from skate.jobs.listing import Job
from skate.jobs.models import JobErrorType, JobStatus
from skate.jobs.records import SUPERVISORS, End
from skate.jobs.supervisor import JobSupervisor
from skate.wire.shapes import NODE_ID_LABEL

_Supervisor: Final = skate.remote(
    num_cpus=0, lifetime="detached", concurrency_groups={"waiting": 1}
)(JobSupervisor)


class Supervisors:
    def __init__(self, address: str, head_node_id: str) -> None:
        self._address = address
        # A job that asks for nothing runs on the head, which no autoscaler removes.
        anywhere = os.environ.get("RAY_JOB_ALLOW_DRIVER_ON_WORKER_NODES") == "1"
        self._by_default = {} if anywhere else {"label_selector": {NODE_ID_LABEL: head_node_id}}
        self._handles: dict[Job, ActorHandle[Any]] = {}

    def watch(self, job: Job, on_gone: Callable[[End], None]) -> None:
        """Start or find a job's supervisor. `on_gone` gets the end to record if it left none."""
        skate.init(
            self._address, namespace=SUPERVISORS, log_to_driver=False, ignore_reinit_error=True
        )
        submission, name = job.submission, job.submission.supervisor_name
        if job.start:
            try:
                handle = skate.get_actor(name)
            except ValueError:
                on_gone(_failure("It was lost while the head was down."))
                return
        else:
            handle = _Supervisor.options(
                name=name,
                get_if_exists=True,
                runtime_env=submission.runtime_env,
                **(submission.placement or self._by_default),
            ).remote(submission)
        self._handles[job] = handle
        ended = handle.wait.remote().future()

        def on_ended(_: object) -> None:
            del self._handles[job]
            # That error means that it is this process which is ending.
            if not isinstance(ended.exception(), RaySystemError):
                on_gone(_failure(ended.exception() or ""))

        ended.add_done_callback(on_ended)

    def stop(self, job: Job) -> None:
        if handle := self._handles.get(job):
            # The answer is taken, so that a supervisor that has just ended is not reported.
            handle.stop.remote().future()

    def kill(self, job: Job) -> None:
        if handle := self._handles.get(job):
            skate.kill(handle)


def _failure(cause: BaseException | str) -> End:
    if isinstance(cause, RuntimeEnvSetupError):
        return End(JobStatus.FAILED, str(cause), JobErrorType.RUNTIME_ENV_SETUP_FAILURE)
    message = f"The job's supervisor died. {cause}"
    return End(JobStatus.FAILED, message, JobErrorType.JOB_SUPERVISOR_ACTOR_DIED)
