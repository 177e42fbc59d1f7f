"""Ray's state API: what the cluster has and is doing.

With no `address`, each function looks at this program's own runtime, or else at the one that the
`skate` command would find. Rows always have every key, whatever `detail` says.
"""

import contextlib
import fnmatch
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from skate.exceptions import AuthenticationError
from skate.runtime import current
from skate.state import logs, queries, reports
from skate.state.finding import find_address
from skate.state.reader import Reader, address_here
from skate.util.state.exception import RayStateApiException, ServerUnavailable


@contextlib.contextmanager
def _reader(address: str | None, timeout: float) -> Iterator[Reader]:
    here = current.core and address in (None, "auto", "local", current.core.address)
    try:
        with Reader(address_here(timeout) if here else find_address(address), timeout) as reader:
            yield reader
    except AuthenticationError:
        raise
    except ConnectionError as error:
        raise ServerUnavailable(str(error)) from None


def _require_all(resource: str, silent: Sequence[str]) -> None:
    if silent:
        raise RayStateApiException(
            f"No response from {', '.join(silent)}. For the other {resource}, "
            "pass raise_on_missing_output=False"
        )


def _as_hex(id: Any) -> str:
    if isinstance(id, str):
        return id
    if not hasattr(id, "hex"):
        raise TypeError(f"An id is a string of hex digits, not {type(id).__name__}")
    return str(id.hex())


def _lister(resource: str) -> Callable[..., list[Any]]:
    def list_rows(
        address: str | None = None,
        filters: Sequence[queries.Filter] | None = None,
        limit: int = 100,
        timeout: float = 30,
        detail: bool = False,
        raise_on_missing_output: bool = True,
    ) -> list[Any]:
        with _reader(address, timeout) as reader:
            rows, _, silent = queries.select(reader, resource, filters or (), limit)
        if raise_on_missing_output:
            _require_all(resource, silent)
        return rows

    return list_rows


def _getter(resource: str) -> Callable[..., Any]:
    def get_row(id: Any, address: str | None = None, timeout: float = 30) -> Any:
        if resource == "tasks" and hasattr(id, "task_id"):
            id = id.task_id()
        with _reader(address, timeout) as reader:
            return queries.get(reader, resource, _as_hex(id))

    return get_row


def _summarizer(resource: str) -> Callable[..., dict[str, Any]]:
    def summarize(
        address: str | None = None, timeout: float = 30, raise_on_missing_output: bool = True
    ) -> dict[str, Any]:
        silent: list[str] = []
        with _reader(address, timeout) as reader:
            summary = reports.summarize(reader, resource, silent)
        if raise_on_missing_output:
            _require_all(resource, silent)
        return summary

    return summarize


list_actors, get_actor = _lister("actors"), _getter("actors")
list_jobs, get_job = _lister("jobs"), _getter("jobs")
list_nodes, get_node = _lister("nodes"), _getter("nodes")
list_objects, get_objects = _lister("objects"), _getter("objects")
list_placement_groups = _lister("placement_groups")
get_placement_group = _getter("placement_groups")
list_runtime_envs = _lister("runtime_envs")
list_tasks, get_task = _lister("tasks"), _getter("tasks")
list_workers, get_worker = _lister("workers"), _getter("workers")
summarize_actors = _summarizer("actors")
summarize_objects = _summarizer("objects")
summarize_tasks = _summarizer("tasks")


def explain(id: Any = None, address: str | None = None, timeout: float = 30) -> str:
    """Say why something waits or has failed, or who keeps an object alive. Ray lacks this."""
    from skate.state.explain import explain

    id = getattr(id, "_actor_id", getattr(id, "id", id))
    with _reader(address, timeout) as reader:
        return "\n\n".join(explain(reader, None if id is None else _as_hex(id)))


def list_logs(
    address: str | None = None,
    node_id: str | None = None,
    node_ip: str | None = None,
    glob_filter: str | None = None,
    timeout: float = 30,
) -> dict[str, list[str]]:
    with _reader(address, timeout) as reader:
        names = logs.names(reader, logs.choose_node(reader, node_id, node_ip))
    kinds = {"out": "worker_out", "err": "worker_err"}
    grouped: dict[str, list[str]] = {}
    for name in fnmatch.filter(names, glob_filter or "*"):
        grouped.setdefault(kinds.get(name.removesuffix(".1")[-3:], "internal"), []).append(name)
    return grouped


def get_log(
    address: str | None = None,
    node_id: str | None = None,
    node_ip: str | None = None,
    filename: str | None = None,
    actor_id: str | None = None,
    task_id: str | None = None,
    pid: int | None = None,
    follow: bool = False,
    tail: int = -1,
    timeout: float = 30,
    suffix: str = "out",
    encoding: str | None = "utf-8",
    errors: str | None = "strict",
    submission_id: str | None = None,
    *,
    filter_ansi_code: bool = False,
) -> Iterator[str | bytes]:
    """Yield text, or bytes if `encoding` is None. What was not UTF-8 has been replaced already."""
    with _reader(address, timeout) as reader:
        if submission_id:
            texts = logs.stream_of_job(reader, submission_id, tail, follow)
        elif actor_id or task_id:
            resource = "tasks" if task_id else "actors"
            log = logs.locate(reader, resource, task_id or actor_id or "", suffix)
            texts = logs.stream(reader, log, tail, follow)
        elif pid or filename:
            node = logs.choose_node(reader, node_id, node_ip)
            log = logs.of_process(node, pid, suffix) if pid else logs.Log(node, filename or "")
            texts = logs.stream(reader, log, tail, follow)
        else:
            raise ValueError("get_log needs a filename, a pid, or an actor's, task's or job's id")
        for text in texts:
            data = (re.sub(r"\x1b\[[0-9;]*m", "", text) if filter_ansi_code else text).encode()
            yield data.decode(encoding, errors or "strict") if encoding else data
