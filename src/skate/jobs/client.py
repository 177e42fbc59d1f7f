"""The client of the Jobs API."""

import os
import sys
from collections.abc import AsyncGenerator, Mapping
from typing import Any
from urllib.parse import quote

import msgspec

from skate import typed_input
from skate.jobs.models import JobDetails, JobRequest, JobStatus, RuntimeEnvSpec
from skate.jobs.server_client import ServerClient


class JobSubmissionClient:
    """Submits jobs to a cluster, and follows them.

    `address` is the URL of the head's server, or the cluster's address. As in Ray,
    `RAY_API_SERVER_ADDRESS`, and else `RAY_ADDRESS`, win over it.
    """

    def __init__(
        self,
        address: str | None = None,
        create_cluster_if_needed: bool = False,
        cookies: Mapping[str, Any] | None = None,
        metadata: Mapping[str, str] | None = None,
        headers: Mapping[str, Any] | None = None,
        verify: str | bool = True,
    ) -> None:
        if address is not None and not isinstance(address, str):
            raise TypeError(f"address must be a string, not {type(address).__name__}")
        self._server = ServerClient(_chosen(address), cookies, headers, verify)
        self._ask = self._server.ask
        self._metadata = dict(metadata or {})
        self.get_version()

    def get_address(self) -> str:
        return self._server.get_address()

    def get_version(self) -> str:
        return str(self._ask("GET", "/api/version")["version"])

    def submit_job(
        self,
        *,
        entrypoint: str,
        job_id: str | None = None,
        runtime_env: Mapping[str, Any] | None = None,
        metadata: Mapping[str, str] | None = None,
        submission_id: str | None = None,
        entrypoint_num_cpus: float | None = None,
        entrypoint_num_gpus: float | None = None,
        entrypoint_memory: int | None = None,
        entrypoint_resources: Mapping[str, float] | None = None,
        entrypoint_label_selector: Mapping[str, str] | None = None,
    ) -> str:
        """Upload the local files of `runtime_env`, start a shell command, and return its id."""
        fields = {
            "entrypoint": entrypoint,
            "submission_id": submission_id or job_id,
            "runtime_env": self._portable(runtime_env) if runtime_env else None,
            "metadata": {**(metadata or {}), **self._metadata},
            "entrypoint_num_cpus": entrypoint_num_cpus,
            "entrypoint_num_gpus": entrypoint_num_gpus,
            "entrypoint_memory": entrypoint_memory,
            "entrypoint_resources": entrypoint_resources,
            "entrypoint_label_selector": entrypoint_label_selector,
        }
        request = typed_input.convert(fields, JobRequest, "The job")
        return str(self._ask("POST", "/api/jobs/", msgspec.json.encode(request))["submission_id"])

    def stop_job(self, job_id: str) -> bool:
        """Ask a job to stop, without waiting for that. Return False if it had ended."""
        return bool(self._ask("POST", f"{_path(job_id)}/stop")["stopped"])

    def delete_job(self, job_id: str) -> bool:
        """Delete the record and logs of a job that has ended."""
        return bool(self._ask("DELETE", _path(job_id))["deleted"])

    def get_job_info(self, job_id: str) -> JobDetails:
        return msgspec.convert(self._ask("GET", _path(job_id)), JobDetails)

    def get_job_status(self, job_id: str) -> JobStatus:
        return self.get_job_info(job_id).status

    def list_jobs(self) -> list[JobDetails]:
        return msgspec.convert(self._ask("GET", "/api/jobs/"), list[JobDetails])

    def get_job_logs(self, job_id: str) -> str:
        return str(self._ask("GET", f"{_path(job_id)}/logs")["logs"])

    def tail_job_logs(self, job_id: str) -> AsyncGenerator[str, None]:
        """Yield a job's output, from its start, until it ends."""
        return self._server.follow(f"{_path(job_id)}/logs/tail")

    def _portable(self, runtime_env: Mapping[str, Any]) -> dict[str, Any]:
        """Return an environment with no local path in it."""
        from skate.api import environments
        from skate.wire.records import Env

        environments.check(runtime_env)
        if callable(runtime_env.get("worker_process_setup_hook")):
            raise ValueError("A submitted job's worker_process_setup_hook must be a dotted name")
        of_files = ("working_dir", "py_modules", "excludes", "pip", "uv")
        others = {key: value for key, value in runtime_env.items() if key not in of_files}
        typed_input.convert(others, RuntimeEnvSpec, "runtime_env")  # Before the time of an upload.
        resolved = environments.describe(environments.resolve(runtime_env, Env(), self._upload))
        return others | {key: resolved[key] for key in of_files if key in resolved}

    def _upload(self, path: str, keep_top: bool, excludes: list[str]) -> str:
        from skate.api.packages import pack

        name, content = pack(path, keep_top, excludes)
        if self._server.send("GET", f"/api/packages/gcs/{name}")[0] != 200:
            self._ask("PUT", f"/api/packages/gcs/{name}", content)
        return f"gcs://{name}"


def _chosen(address: str | None) -> str:
    address = os.environ.get("RAY_API_SERVER_ADDRESS") or os.environ.get("RAY_ADDRESS") or address
    if address and "://" in address:
        return address
    from skate.state.finding import find_address

    # Without an import, as a program that has not loaded the runtime has no cluster of its own.
    core = getattr(sys.modules.get("skate.runtime.current"), "core", None)
    if address in (None, "", "auto") and core and core.address:
        return str(core.address)
    return find_address(address, clusters_only=True)


def _path(job_id: str) -> str:
    if not job_id:
        raise ValueError("A job's id cannot be empty")
    return f"/api/jobs/{quote(job_id, safe='')}"
