"""The actor that holds a job's resources, runs its entrypoint, and records what came of it.

It starts the job as soon as it exists, and needs nothing more from the server that made it.
"""

import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import threading
from typing import Final

import skate
from skate import system
from skate.alias.children import pass_to_children
from skate.api.job_config import SUBMITTED_CONFIG
from skate.experimental import internal_kv
from skate.jobs import logs, records
from skate.jobs.models import JobErrorType, JobStatus
from skate.jobs.records import End, Start, Submission
from skate.system import keeper

_QUOTED_LINES: Final = 10
_QUOTED_BYTES: Final = 20_000


class OwnKeyValues:
    """The store as a worker reaches it: through its node, which waits while control is away."""

    def kv_get(self, key: str, namespace: str) -> bytes | None:
        return internal_kv._internal_kv_get(key, namespace=namespace)

    def kv_put(self, key: str, value: bytes, namespace: str, overwrite: bool = True) -> bool:
        return internal_kv._internal_kv_put(key, value, overwrite, namespace=namespace)

    def kv_del(self, key: str, namespace: str, prefix: bool = False) -> int:
        return internal_kv._internal_kv_del(key, del_by_prefix=prefix, namespace=namespace)


class JobSupervisor:
    def __init__(self, submission: Submission) -> None:
        self._kv = OwnKeyValues()
        self._submission = submission
        self._to_keeper, self._keepers_end = socket.socketpair()
        self._asked_to_stop = False
        self._thread = threading.Thread(target=self._supervise, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._asked_to_stop = True
        self._to_keeper.shutdown(socket.SHUT_WR)

    # In a group of its own, so that it keeps no `stop` waiting.
    @skate.method(concurrency_group="waiting")
    def wait(self) -> None:
        self._thread.join()

    def _supervise(self) -> None:
        context, kv, job = skate.get_runtime_context(), self._kv, self._submission
        try:
            # A job that was called off may have been deleted since, and the claim with it.
            if records.note(kv, job, Start(context.get_node_id())) and records.exists(kv, job):
                records.note(kv, job, self._outcome())
        finally:
            context.current_actor.__ray_terminate__.remote()

    def _outcome(self) -> End:
        try:
            code = self._run_entrypoint()
        except (OSError, ValueError) as error:
            message = f"The entrypoint could not be run: {error}"
            return End(JobStatus.FAILED, message, JobErrorType.JOB_ENTRYPOINT_COMMAND_START_ERROR)
        if self._asked_to_stop:
            return End(JobStatus.STOPPED, records.STOPPED_MESSAGE)
        if code == 0:
            return End(JobStatus.SUCCEEDED, "Job finished successfully.", exit_code=0)
        output, _ = logs.read(self._kv, self._submission.run, -_QUOTED_BYTES)
        last_lines = "".join(output.decode(errors="replace").splitlines(True)[-_QUOTED_LINES:])
        message = f"The entrypoint {system.describe_exit(code)}. Its last output:\n{last_lines}"
        return End(JobStatus.FAILED, message, JobErrorType.JOB_ENTRYPOINT_COMMAND_ERROR, code)

    def _run_entrypoint(self) -> int:
        """Return the exit code, once no process of the job is left and its output is stored."""
        job = self._submission
        first_signal, grace = _way_to_stop()
        # In case the keeper is killed. If this process is, the keeper cleans up.
        keeper.adopt_orphans()
        command = [keeper.__file__, str(first_signal.value), str(grace), job.entrypoint]
        with self._keepers_end:
            process = subprocess.Popen(
                [sys.executable, "-I", "-S", *command],
                env=_variables(job),
                stdin=self._keepers_end.fileno(),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        assert process.stdout
        output, log = process.stdout.fileno(), logs.LogWriter(self._kv, job.run)
        log.write(f"Running entrypoint for job {job.id}: {job.entrypoint}\n".encode())
        report = self._to_keeper.fileno()
        # The pipe's end is no sign of the job's: a stranger may have been handed it.
        while report not in select.select([output, report], [], [])[0]:
            log.write(os.read(output, logs.PAGE))
        reported, own_code = self._to_keeper.recv(16), process.wait()
        keeper.end_descendants(first_signal, grace)
        os.set_blocking(output, False)
        log.write(process.stdout.read(1 << 20) or b"")
        log.close()
        return int(reported) if reported else own_code or 1


def _way_to_stop() -> tuple[signal.Signals, float]:
    name = os.environ.get("RAY_JOB_STOP_SIGNAL", "SIGTERM")
    if name not in ("SIGTERM", "SIGINT"):
        raise ValueError(f"RAY_JOB_STOP_SIGNAL is {name!r}; use SIGTERM or SIGINT")
    seconds = os.environ.get("RAY_JOB_STOP_WAIT_TIME_S", "3")
    if not seconds.replace(".", "", 1).isdecimal():
        raise ValueError(f"RAY_JOB_STOP_WAIT_TIME_S is {seconds!r}; use a number of seconds")
    return signal.Signals[name], float(seconds)


def _variables(job: Submission) -> dict[str, str]:
    if "PATH" not in (job.runtime_env.get("env_vars") or {}):
        os.environ["PATH"] = _path_to_our_python()
    pass_to_children()
    metadata = {"job_submission_id": job.id, "job_name": job.id, **job.metadata}
    return {
        **os.environ,
        SUBMITTED_CONFIG: json.dumps({"runtime_env": job.runtime_env, "metadata": metadata}),
        "RAY_JOB_SUBMISSION_ID": job.id,
        "RAY_ADDRESS": skate.get_runtime_context().gcs_address,
        "PYTHONUNBUFFERED": "1",
    }


def _path_to_our_python() -> str:
    """Have `python` mean the one with skate, even if its environment was never activated."""
    folders = os.get_exec_path()
    with_python = (n for n, folder in enumerate(folders) if shutil.which("python3", path=folder))
    folders.insert(next(with_python, len(folders)), os.path.dirname(sys.executable))
    return os.pathsep.join(dict.fromkeys(folders))
