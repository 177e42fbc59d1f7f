"""What travels between a client and the Jobs API, under Ray's names."""

import enum
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct


class JobStatus(enum.StrEnum):
    PENDING = "PENDING"
    RUNNING = "RUNNING"
    STOPPED = "STOPPED"
    SUCCEEDED = "SUCCEEDED"
    FAILED = "FAILED"

    def is_terminal(self) -> bool:
        return self not in (JobStatus.PENDING, JobStatus.RUNNING)


class JobType(enum.StrEnum):
    SUBMISSION = "SUBMISSION"
    DRIVER = "DRIVER"


class JobErrorType(enum.StrEnum):
    RUNTIME_ENV_SETUP_FAILURE = "RUNTIME_ENV_SETUP_FAILURE"
    JOB_SUPERVISOR_ACTOR_START_TIMEOUT = "JOB_SUPERVISOR_ACTOR_START_TIMEOUT"
    JOB_SUPERVISOR_ACTOR_START_FAILURE = "JOB_SUPERVISOR_ACTOR_START_FAILURE"
    JOB_SUPERVISOR_ACTOR_UNSCHEDULABLE = "JOB_SUPERVISOR_ACTOR_UNSCHEDULABLE"
    JOB_SUPERVISOR_ACTOR_UNKNOWN_FAILURE = "JOB_SUPERVISOR_ACTOR_UNKNOWN_FAILURE"
    JOB_SUPERVISOR_ACTOR_DIED = "JOB_SUPERVISOR_ACTOR_DIED"
    JOB_ENTRYPOINT_COMMAND_START_ERROR = "JOB_ENTRYPOINT_COMMAND_START_ERROR"
    JOB_ENTRYPOINT_COMMAND_ERROR = "JOB_ENTRYPOINT_COMMAND_ERROR"


class _Model(Struct):
    """Ray's are pydantic models, and programs turn them into dicts and JSON by its methods."""

    def model_dump(self) -> Any:
        return msgspec.to_builtins(self)

    def model_dump_json(self) -> str:
        return msgspec.json.encode(self).decode()

    def dict(self) -> Any:
        return self.model_dump()

    def json(self) -> str:
        return self.model_dump_json()


class DriverInfo(_Model):
    id: str
    node_ip_address: str
    pid: str


class JobInfo(_Model, kw_only=True):
    status: JobStatus
    entrypoint: str
    message: str | None = None
    error_type: str | None = None
    # In milliseconds since 1970.
    start_time: int | None = None
    end_time: int | None = None
    metadata: dict[str, str] | None = None
    runtime_env: dict[str, Any] | None = None
    driver_agent_http_address: str | None = None
    driver_node_id: str | None = None
    driver_exit_code: int | None = None


class JobDetails(JobInfo, kw_only=True):
    type: JobType
    # That of the driver; of the last one, if the entrypoint started several.
    job_id: str | None = None
    submission_id: str | None = None
    driver_info: DriverInfo | None = None


class _Typed(Struct, forbid_unknown_fields=True, omit_defaults=True):
    pass


class _Requirements(_Typed):
    packages: list[str] | str
    constraints: list[str] | None = None


class _Pip(_Requirements):
    pip_install_options: list[str] | None = None
    pip_check: bool | None = None
    pip_version: str | None = None


class _Uv(_Requirements):
    uv_pip_install_options: list[str] | None = None
    uv_check: bool | None = None
    uv_version: str | None = None


class _Config(_Typed):
    setup_timeout_seconds: float | None = None
    eager_install: bool | None = None
    log_files: list[str] | None = None


class RuntimeEnvSpec(_Typed):
    """A runtime environment as JSON or YAML can spell it."""

    working_dir: str | None = None
    py_modules: list[str] | None = None
    excludes: list[str] | None = None
    # Their values are checked later, where a wrong one can be named.
    env_vars: dict[str, Any] | None = None
    pip: list[str] | str | _Pip | None = None
    uv: list[str] | str | _Uv | None = None
    py_executable: str | None = None
    worker_process_setup_hook: str | None = None
    config: _Config | None = None
    # These are read so that they can be refused as unsupported, and not as misspelt.
    conda: Any = None
    container: Any = None
    image_uri: Any = None
    # Ray's client adds it to `pip`.
    _ray_commit: str | None = None

    def as_dict(self) -> dict[str, Any]:
        return dict(msgspec.to_builtins(self))


_Amount = Annotated[float, Meta(ge=0)]


class JobRequest(_Typed, kw_only=True):
    # Linux allows one argument 128 KiB, and a character may take four bytes.
    entrypoint: Annotated[str, Meta(min_length=1, max_length=32_000)]
    submission_id: Annotated[str, Meta(max_length=256)] | None = None
    # The older name of `submission_id`.
    job_id: Annotated[str, Meta(max_length=256)] | None = None
    runtime_env: RuntimeEnvSpec | None = None
    metadata: dict[str, str] | None = None
    entrypoint_num_cpus: _Amount | None = None
    entrypoint_num_gpus: _Amount | None = None
    entrypoint_memory: _Amount | None = None
    entrypoint_resources: dict[str, _Amount] | None = None
    entrypoint_label_selector: dict[str, str] | None = None
