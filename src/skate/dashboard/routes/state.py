"""The state API over HTTP, with Ray's paths and the shape of its replies."""

import asyncio
import fnmatch
import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated, Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from skate.dashboard.guard import lacks_token
from skate.dashboard.head import head_of
from skate.dashboard.ray_rows import as_rays
from skate.dashboard.replies import discreet_reply, json_reply, read_query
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
    glob: str = "*"


# Ray has more ways to choose a log. To ignore one would give another log than was asked for.
class _LogQuery(msgspec.Struct, forbid_unknown_fields=True):
    task_id: str = ""
    actor_id: str = ""
    node_id: str = ""
    filename: str = ""
    lines: int = 1000


def _in_envelope(
    read: Callable[[Reader, Request, _Query], object],
) -> Callable[[Request], Awaitable[Response]]:
    def answer(reader: Reader, request: Request, query: _Query) -> Response:
        return discreet_reply(request, _envelope(read(reader, request, query)))

    async def endpoint(request: Request) -> Response:
        try:
            query = read_query(request, _Query)
            async with asyncio.timeout(query.timeout):
                return await head_of(request).read(answer, request, query)
        except HTTPException as error:
            return json_reply(_envelope(None, error.detail), error.status_code)
        except TimeoutError:
            late = f"The cluster did not answer within {query.timeout:g} s."
            return json_reply(_envelope(None, late), 504)

    return endpoint


def _envelope(result: object, complaint: str = "") -> dict[str, Any]:
    return {"result": not complaint, "msg": complaint, "data": {"result": result}}


def _filters(request: Request) -> list[tuple[str, str, str]]:
    keys, predicates, values = (
        request.query_params.getlist(f"filter_{part}") for part in ("keys", "predicates", "values")
    )
    if not len(keys) == len(predicates) == len(values):
        raise ValueError("Give filter_keys, filter_predicates and filter_values equally often.")
    return list(zip(keys, predicates, values, strict=True))


def _select(reader: Reader, request: Request, query: _Query) -> queries.Selection:
    resource = request.path_params["resource"]
    if resource not in ROWS:
        raise HTTPException(404, f"{resource!r} cannot be listed; use one of {', '.join(ROWS)}")
    filters = _filters(request)
    if lacks_token(request) and any(key.lower() == "runtime_env" for key, _, _ in filters):
        raise HTTPException(403, "Filtering by runtime_env needs the token.")
    return queries.select(reader, resource, filters, query.limit)


def _list(reader: Reader, request: Request, query: _Query) -> dict[str, Any]:
    rows, total, silent = _select(reader, request, query)
    return _listing(as_rays(request.path_params["resource"], rows), total, silent)


def _summarize(resource: str, reader: Reader, request: Request, _: _Query) -> dict[str, Any]:
    if _filters(request) or request.query_params.get("summary_by", "func_name") != "func_name":
        raise ValueError("A summary takes no filters, and no summary_by but func_name.")
    return _listing({"node_id_to_summary": reports.summarize(reader, resource)}, 1)


def _listing(result: object, total: int, silent: Sequence[str] = ()) -> dict[str, Any]:
    counts = dict.fromkeys(("total", "num_after_truncation", "num_filtered"), total)
    warning = f"No response came from {', '.join(silent)}." if silent else ""
    return counts | {"result": result, "partial_failure_warning": warning, "warnings": None}


def _list_logs(reader: Reader, _: Request, query: _Query) -> dict[str, list[str]]:
    node_id = logs.choose_node(reader, query.node_id, query.node_ip)
    return {"logs": fnmatch.filter(logs.names(reader, node_id), query.glob)}


async def read_log(request: Request) -> Response:
    query, read = read_query(request, _LogQuery), head_of(request).read
    if query.task_id:
        return PlainTextResponse(await read(logs.of_task, query.task_id, query.lines))
    if query.actor_id:
        return PlainTextResponse(await read(logs.of_actor, query.actor_id, query.lines))
    if query.node_id and query.filename:
        return PlainTextResponse(await read(logs.read, query.node_id, query.filename, query.lines))
    raise HTTPException(400, "Give task_id, or actor_id, or node_id and filename.")


async def get_trace(request: Request) -> Response:
    return json_reply(await head_of(request).read(trace, read_query(request, _Query).job_id))


async def get_rows(request: Request) -> Response:
    """For the pages, which show more than Ray's rows hold."""
    rows, total, _ = await head_of(request).read(_select, request, read_query(request, _Query))
    return discreet_reply(request, {"rows": rows, "total": total})


ROUTES = [
    Route("/api/view/rows/{resource}", get_rows),
    Route("/api/v0/logs", _in_envelope(_list_logs)),
    Route("/api/v0/logs/file", read_log),
    Route("/api/v0/tasks/timeline", get_trace),
    *(
        Route(f"/api/v0/{kind}/summarize", _in_envelope(functools.partial(_summarize, kind)))
        for kind in ("tasks", "actors", "objects")
    ),
    Route("/api/v0/{resource}", _in_envelope(_list)),
]
