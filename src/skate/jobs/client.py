"""The client of the Jobs API."""

import base64
import contextlib
import functools
import http.client
import os
import ssl
import sys
from collections.abc import AsyncIterator, Mapping
from typing import Any, Final
from urllib.parse import quote, unquote, urlsplit

import msgspec

from skate import typed_input
from skate.exceptions import AuthenticationError
from skate.extras import import_from_extra
from skate.jobs.models import JobDetails, JobRequest, JobStatus, RuntimeEnvSpec
from skate.wire.tokens import find_token

_TIMEOUT_SECONDS: Final = 300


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
        url = urlsplit(_server_url(address).rstrip("/"))
        self._headers = {name.title(): str(value) for name, value in (headers or {}).items()}
        if url.username:
            login = unquote(f"{url.username}:{url.password or ''}").encode()
            self._headers.setdefault("Authorization", f"Basic {base64.b64encode(login).decode()}")
        if cookies:
            self._headers["Cookie"] = "; ".join(f"{name}={v}" for name, v in cookies.items())
        # The usual header may be taken by a proxy's own login.
        name = "X-Ray-Authorization" if "Authorization" in self._headers else "Authorization"
        with contextlib.suppress(AuthenticationError):  # The headers may bring the token.
            self._headers.setdefault(name, f"Bearer {find_token().decode('latin-1')}")
        self._url = url._replace(netloc=url.netloc.rpartition("@")[2])
        self._metadata = dict(metadata or {})
        self._tls = _tls_context(verify) if url.scheme == "https" else None
        self.get_version()

    def get_address(self) -> str:
        return self._url.geturl()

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

    async def tail_job_logs(self, job_id: str) -> AsyncIterator[str]:
        """Yield a job's output, from its start, until it ends."""
        errors = import_from_extra("websockets.exceptions", "default")
        connect = import_from_extra("websockets.asyncio.client", "default").connect
        url = f"ws{self.get_address().removeprefix('http')}{_path(job_id)}/logs/tail"
        # No pings, since a reader that takes its time, such as a pager, would miss their answers.
        options = {"ssl": self._tls, "proxy": None, "max_size": None, "ping_interval": None}
        try:
            async with connect(url, additional_headers=self._headers, **options) as socket:
                async for text in socket:
                    yield text
                if socket.close_code != 1000:
                    raise errors.ConnectionClosedError(None, None)
        except errors.InvalidStatus as error:
            raise _refusal(error.response.status_code, bytes(error.response.body)) from None
        except errors.WebSocketException:
            raise RuntimeError(
                f"The connection to {self.get_address()} was lost; the job {job_id} may go on"
            ) from None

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
        if self._send("GET", f"/api/packages/gcs/{name}")[0] != 200:
            self._ask("PUT", f"/api/packages/gcs/{name}", content)
        return f"gcs://{name}"

    def _ask(self, method: str, path: str, body: bytes | None = None) -> Any:
        status, reply = self._send(method, path, body)
        if status != 200:
            raise _refusal(status, reply)
        return typed_input.parse_json(reply or b"null", object, f"The reply to {path}")

    def _send(self, method: str, path: str, body: bytes | None = None) -> tuple[int, bytes]:
        kind = http.client.HTTPConnection
        opener = functools.partial(http.client.HTTPSConnection, context=self._tls)
        connection = (opener if self._tls else kind)(self._url.netloc, timeout=_TIMEOUT_SECONDS)
        content = "application/octet-stream" if method == "PUT" else "application/json"
        try:
            headers = {"Content-Type": content, **self._headers}
            connection.request(method, self._url.path + path, body, headers)
            response = connection.getresponse()
            return response.status, response.read()
        except (OSError, http.client.HTTPException) as error:
            raise ConnectionError(f"Failed to connect to {self.get_address()}: {error}") from None
        finally:
            connection.close()


def _server_url(address: str | None) -> str:
    address = os.environ.get("RAY_API_SERVER_ADDRESS") or os.environ.get("RAY_ADDRESS") or address
    if address and "://" in address:
        if not address.startswith(("http://", "https://")):
            raise ValueError("The address must be an http or https URL, or the head's HOST:PORT")
        return address
    from skate.api import discovery
    from skate.dashboard.lookup import find_url

    if address in (None, "", "auto"):
        # Without an import, as a program that has not loaded the runtime has no cluster of its own.
        core = getattr(sys.modules.get("skate.runtime.current"), "core", None)
        address = (core and core.address) or discovery.find_cluster(None)
    if not address:
        raise ConnectionError(
            "No cluster is running on this machine. Start one with `skate start --head`, "
            "or give its address, such as http://127.0.0.1:8265"
        )
    return find_url(discovery.resolve(address))


def _tls_context(verify: str | bool) -> ssl.SSLContext:
    if isinstance(verify, str):
        if not os.path.exists(verify):
            raise FileNotFoundError(f"verify names {verify}, which does not exist")
        if os.path.isdir(verify):
            return ssl.create_default_context(capath=verify)
        return ssl.create_default_context(cafile=verify)
    context = ssl.create_default_context()
    if not verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def _path(job_id: str) -> str:
    if not job_id:
        raise ValueError("A job's id cannot be empty")
    return f"/api/jobs/{quote(job_id, safe='')}"


def _refusal(status: int, reply: bytes) -> Exception:
    kind = AuthenticationError if status in (401, 403) else RuntimeError
    return kind(f"Request failed with status code {status}: {reply.decode(errors='replace')}")
