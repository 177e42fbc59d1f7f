"""`init` and `shutdown`."""

import atexit
import contextlib
import functools
import os
import pickle
import sys
import threading
import uuid
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

from skate import alias, version
from skate.api import discovery, environments
from skate.api.job_config import JobConfig, with_submitted
from skate.api.node_settings import describe_node, spill_dir_of
from skate.exceptions import RaySystemError
from skate.runtime import current
from skate.runtime.core import Core
from skate.runtime.driver import Driver
from skate.runtime.functions import own_search_path
from skate.wire.control_messages import Keys, KvList, KvPut
from skate.wire.messages import Preload
from skate.wire.records import PACKAGES, Env, Job, NodeInfo

if TYPE_CHECKING:
    from skate.api.logging_config import LoggingConfig
    from skate.dashboard.own_head import OwnHead

# They tune parts of Ray that skate does without, and cannot change a result.
_IGNORED = {
    *("_plasma_directory", "_enable_object_reconstruction", "_driver_object_store_memory"),
    *("_redis_username", "_redis_password", "_redis_max_memory", "_metrics_export_port"),
    *("_node_name", "_skip_env_hook", "_tracing_startup_hook"),
}

_lock = threading.RLock()
_driver: Driver | None = None
_own_head: "OwnHead | None" = None


class RayContext(Mapping[str, Any]):
    """What `init` returns. As a context manager, it shuts the runtime down on exit."""

    ray_version = version.RAY_VERSION
    ray_commit = version.RAY_COMMIT
    python_version = "{}.{}.{}".format(*sys.version_info)

    def __init__(self, core: Core) -> None:
        self._core = core

    @functools.cached_property
    def dashboard_url(self) -> str | None:
        """HOST:PORT, if the cluster has a dashboard."""
        if self._core.address and not self._core.closed:
            from skate.dashboard.lookup import find_url

            with contextlib.suppress(ConnectionError):
                return find_url(self._core.address).removeprefix("http://")
        return None

    @functools.cached_property
    def address_info(self) -> dict[str, Any]:
        core = self._core
        # Made only for those who ask, so that most programs never touch the disk.
        if not core.closed:
            os.makedirs(core.node.spill_dir, 0o700, exist_ok=True)
        return {
            "address": core.address or "local",
            "gcs_address": core.address or "local",
            "node_id": core.node.id,
            "node_ip_address": core.node.ip,
            "session_dir": core.node.spill_dir,
            "webui_url": self.dashboard_url,
        }

    def disconnect(self) -> None:
        shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        shutdown()

    def __getitem__(self, key: str) -> Any:
        return self.address_info[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.address_info)

    def __len__(self) -> int:
        return len(self.address_info)

    def __repr__(self) -> str:
        return f"RayContext({self._core.address or 'local'}, skate {version.__version__})"


def init(
    address: str | None = None,
    *,
    num_cpus: int | None = None,
    num_gpus: int | None = None,
    resources: Mapping[str, float] | None = None,
    labels: Mapping[str, str] | None = None,
    object_store_memory: float | None = None,
    ignore_reinit_error: bool = False,
    namespace: str | None = None,
    runtime_env: Mapping[str, Any] | None = None,
    job_config: JobConfig | None = None,
    log_to_driver: bool | None = None,
    logging_config: "LoggingConfig | None" = None,
    logging_level: int | str | None = None,
    logging_format: str | None = None,
    configure_logging: bool = True,
    include_dashboard: bool | None = None,
    dashboard_host: str | None = None,
    dashboard_port: int | None = None,
    local_mode: bool = False,
    storage: str | os.PathLike[str] | None = None,
    object_spilling_directory: str | None = None,
    _object_spilling_directory: str | None = None,
    _system_config: Mapping[str, Any] | None = None,
    _temp_dir: str | None = None,
    _memory: float | None = None,
    _node_ip_address: str | None = None,
    **others: Any,
) -> RayContext:
    """Join a cluster, or start a runtime on this machine. The first use of the API calls this."""
    global _driver
    if unknown := sorted(set(others) - _IGNORED):
        raise RuntimeError(f"init does not know the argument {', '.join(unknown)}")
    if local_mode:
        raise RuntimeError("local_mode is not supported; call the functions directly to debug them")
    with _lock:
        if current.core:
            if ignore_reinit_error:
                return RayContext(current.core)
            raise RuntimeError("init was called twice; pass ignore_reinit_error=True to allow it")
        job_config = job_config or JobConfig()
        job = _describe_job(namespace, job_config, log_to_driver)
        cluster = _cluster_at(address, _temp_dir)
        layers = (job_config.runtime_env, runtime_env)
        # A runtime of its own would lack a submitted job's packages, and inherits its variables.
        job.env, packages = _job_environment(*with_submitted(*layers) if cluster else layers)
        if logging_config:
            logging_config._apply()
            job.logging_setup = pickle.dumps(logging_config._apply)
        spill_dir = object_spilling_directory or _object_spilling_directory
        of_node: dict[str, Any] = {
            "num_cpus": num_cpus,
            "num_gpus": num_gpus,
            "resources": resources,
            "labels": labels,
            "object_store_memory": object_store_memory,
            "memory": _memory,
            "spill_dir": spill_dir or spill_dir_of(_system_config),
        }
        describe = functools.partial(describe_node, ip=_node_ip_address, temp_dir=_temp_dir)
        if cluster:
            if given := [name for name, value in of_node.items() if value not in (None, {})]:
                raise ValueError(
                    f"init is joining the cluster at {cluster}, so it cannot take {given[0]}; "
                    'pass address="local" for a runtime of its own'
                )
            _driver = Driver.join(job, cluster, lambda: _bare(describe(is_head=False)))
        elif _wants_dashboard(include_dashboard, dashboard_host, dashboard_port):
            _driver = _start_with_dashboard(
                job, describe(**of_node), dashboard_host, dashboard_port
            )
        else:
            _driver = Driver.start_alone(job, describe(**of_node))
        link = _driver.core.link
        for uri, content in packages.items():
            if not link.ask(Keys, KvList, PACKAGES, uri.encode(), False).keys:
                link.ask(Keys, KvPut, PACKAGES, uri.encode(), content, False)
        if storage is not None:
            _publish_storage(os.fspath(storage))
        eager = ((runtime_env or {}).get("config") or {}).get("eager_install", True)
        link.post(Preload(["numpy"] if "numpy" in sys.modules else [], warm_up=bool(eager)))
        return RayContext(_driver.core)


def shutdown(_exiting_interpreter: bool = False, *, wait_for_processes: bool = True) -> None:
    """End the runtime that `init` started. Afterwards, `init` may be called again."""
    global _driver, _own_head
    with _lock:
        driver, head, _driver, _own_head = _driver, _own_head, None, None
        # In a forked child, the runtime is the parent's.
        if driver and driver.core is current.core:
            try:
                driver.shut_down()
            finally:
                if head:
                    head.stop()


def is_initialized() -> bool:
    return current.core is not None


def core() -> Core:
    """Return this process's runtime, after starting one if there is none."""
    if current.core is None:
        if os.environ.get("RAY_ENABLE_AUTO_CONNECT") == "0":
            raise RaySystemError("The runtime has not been started; call init() first")
        init(ignore_reinit_error=True)
    assert current.core is not None
    return current.core


def _cluster_at(address: str | None, temp_dir: str | None) -> str | None:
    """Return the address to join, or None to start a runtime."""
    if address in (None, "auto"):
        address = os.environ.get("RAY_ADDRESS") or address
    if address not in (None, "auto"):
        if not isinstance(address, str):
            raise TypeError(f"address must be a string, not {type(address).__name__}")
        # Skate has no client protocol of Ray's kind, and needs none: any machine can join.
        if address.startswith("ray://"):
            raise ValueError(
                f"skate does not speak ray://; use the head's HOST:PORT, not {address}"
            )
        return None if address == "local" else discovery.resolve(address)
    found = discovery.find_cluster(temp_dir)
    if address == "auto" and not found:
        raise ConnectionError("No cluster is running here; start one with `skate start --head`")
    return found


def _wants_dashboard(include: bool | None, host: str | None, port: int | None) -> bool:
    if include is not None or (host is None and port is None):
        return bool(include)
    from skate.dashboard.launch import missing_libraries

    return not missing_libraries()


def _start_with_dashboard(job: Job, node: NodeInfo, host: str | None, port: int | None) -> Driver:
    global _own_head
    from skate.dashboard.own_head import OwnHead

    head = OwnHead(node, host, port)
    try:
        driver = Driver.join(job, head.address, lambda: _bare(node))
    except BaseException:
        head.stop()
        raise
    _own_head = head
    print(head.server.directions, file=sys.stderr)
    return driver


def _publish_storage(url: str) -> None:
    """Leave the URL where the workflow library, in any process of the job, looks for it."""
    from skate.api.runtime_context import get_runtime_context
    from skate.experimental.internal_kv import _internal_kv_put

    _internal_kv_put(f"storage:{get_runtime_context().get_job_id()}", url, namespace="workflow")


def _job_environment(*layers: Mapping[str, Any] | None) -> tuple[Env, dict[str, bytes]]:
    """Return a job's environment, and the content of the packages to upload for it."""
    env, contents = Env(), {}

    def pack(path: str, keep_top: bool, excludes: list[str]) -> str:
        from skate.api import packages

        name, content = packages.pack(path, keep_top, excludes)
        contents[f"gcs://{name}"] = content
        return f"gcs://{name}"

    for layer in layers:
        environments.check(layer)
        env = environments.resolve(layer, env, pack)
    return env, contents


def _bare(node: NodeInfo) -> NodeInfo:
    node.resources, node.serves_one_driver = {}, True
    return node


def _describe_job(
    namespace: str | None,
    config: JobConfig,
    log_to_driver: bool | None,
) -> Job:
    if namespace is None:
        namespace = config.ray_namespace or os.environ.get("RAY_NAMESPACE") or str(uuid.uuid4())
    if not isinstance(namespace, str):
        raise TypeError(f"namespace must be a string, not {type(namespace).__name__}")
    if not namespace:
        raise ValueError("namespace cannot be empty")
    if log_to_driver is None:
        log_to_driver = os.environ.get("RAY_LOG_TO_DRIVER", "1").lower() not in ("0", "false")
    try:
        cwd = os.getcwd()
    except FileNotFoundError:
        raise FileNotFoundError("The working folder has been deleted; change to another") from None
    return Job(
        namespace=namespace,
        sys_path=[*map(os.path.abspath, config.code_search_path), *own_search_path()],
        cwd=cwd,
        log_to_driver=bool(log_to_driver),
        as_ray=alias.is_installed(),
        detach_actors=config.default_actor_lifetime == "detached",
    )


atexit.register(shutdown)
os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]
