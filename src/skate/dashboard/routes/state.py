"""The state API over HTTP, with Ray's paths and the shape of its replies."""

import asyncio
import fnmatch
from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated, Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from skate.dashboard.guard import lacks_token
from skate.dashboard.head import head_of
from skate.dashboard.replies import json_reply, read_query
from skate.state import logs, queries, reports
from skate.state.reader import Reader
from skate.state.rows import ROWS
from skate.state.timeline import trace


class _Query(msgspec.Struct):
    limit: int = 100
    timeout: Annotated[float, msgspec.Meta(gt=0)] = 30
    node_id: str = ""
    node_ip: str = ""
    job_id: str | None = None
    task_id: str = ""
    actor_id: str = ""
    filename: str = ""
    glob: str = "*"
    lines: Annotated[int, msgspec.Meta(ge=-1, lt=2**31)] = 1000


def _in_envelope(
    read: Callable[[Reader, Request, _Query], object],
) -> Callable[[Request], Awaitable[Response]]:
    def reply(status: int, message: str, result: object) -> Response:
        return json_reply(
            {"result": status == 200, "msg": message, "data": {"result": result}}, status
        )

    async def endpoint(request: Request) -> Response:
        try:
            query = read_query(request, _Query)
            async with asyncio.timeout(query.timeout):
                return reply(200, "", await head_of(request).read(read, request, query))
        except HTTPException as error:
            return reply(error.status_code, error.detail, None)
        except TimeoutError:
            return reply(504, f"The cluster did not answer within {query.timeout:g} s.", None)

    return endpoint


def _filters(request: Request) -> list[tuple[str, str, str]]:
    keys, predicates, values = (
        request.query_params.getlist(f"filter_{part}") for part in ("keys", "predicates", "values")
    )
    if not len(keys) == len(predicates) == len(values):
        raise ValueError("Give filter_keys, filter_predicates and filter_values equally often.")
    return list(zip(keys, predicates, values, strict=True))


def _list(reader: Reader, request: Request, query: _Query) -> dict[str, Any]:
    resource = request.path_params["resource"]
    if resource not in ROWS:
        raise HTTPException(404, f"{resource!r} cannot be listed; use one of {', '.join(ROWS)}")
    filters = _filters(request)
    hides_environments = resource == "jobs" and lacks_token(request)
    if hides_environments and any(key.lower() == "runtime_env" for key, _, _ in filters):
        raise HTTPException(403, "Filtering jobs by runtime_env needs the token.")
    selection = queries.select(reader, resource, filters, query.limit)
    for job in selection.rows if hides_environments else ():
        job.runtime_env = None
    return _listing(*selection)


def _summarize(reader: Reader, request: Request, _: _Query) -> dict[str, Any]:
    if _filters(request) or request.query_params.get("summary_by", "func_name") != "func_name":
        raise ValueError("A summary takes no filters, and no summary_by but func_name.")
    summary = reports.summarize(reader, request.url.path.split("/")[-2])
    return _listing({"node_id_to_summary": summary}, 1)


def _listing(result: object, total: int, silent: Sequence[str] = ()) -> dict[str, Any]:
    counts = dict.fromkeys(("total", "num_after_truncation", "num_filtered"), total)
    warning = f"No response came from {', '.join(silent)}." if silent else ""
    return counts | {"result": result, "partial_failure_warning": warning, "warnings": None}


def _list_logs(reader: Reader, _: Request, query: _Query) -> dict[str, list[str]]:
    node_id = logs.choose_node(reader, query.node_id, query.node_ip)
    return {"logs": fnmatch.filter(logs.names(reader, node_id), query.glob)}


async def read_log(request: Request) -> Response:
    query, read = read_query(request, _Query), head_of(request).read
    if query.task_id:
        return PlainTextResponse(await read(logs.of_task, query.task_id, query.lines))
    if query.actor_id:
        return PlainTextResponse(await read(logs.of_actor, query.actor_id, query.lines))
    if query.node_id and query.filename:
        return PlainTextResponse(await read(logs.read, query.node_id, query.filename, query.lines))
    raise HTTPException(400, "Give task_id, or actor_id, or node_id and filename.")


async def get_trace(request: Request) -> Response:
    return json_reply(await head_of(request).read(trace, read_query(request, _Query).job_id))


ROUTES = [
    Route("/api/v0/logs", _in_envelope(_list_logs)),
    Route("/api/v0/logs/file", read_log),
    Route("/api/v0/tasks/timeline", get_trace),
    *(
        Route(f"/api/v0/{kind}/summarize", _in_envelope(_summarize))
        for kind in ("tasks", "actors", "objects")
    ),
    Route("/api/v0/{resource}", _in_envelope(_list)),
]
