"""Ray's Jobs API. Its clients load some replies into dataclasses, so those have no further keys."""

import asyncio
import codecs
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any, Final, TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route, WebSocketRoute
from starlette.websockets import WebSocket, WebSocketDisconnect

from skate.dashboard.head import Head, head_of
from skate.dashboard.replies import discreet_reply, json_reply, read_json
from skate.jobs import logs, packages
from skate.jobs.listing import Job
from skate.jobs.manager import JobManager, UnknownJob
from skate.jobs.models import JobRequest
from skate.wire.records import PACKAGE_LIMIT

T = TypeVar("T")

# Even if every byte is replaced by three, that is within the 1 MiB that clients take by default.
_FRAME_BYTES: Final = 256 << 10
# A tail looks for output ever less often while there is none.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.01, 0.25


@contextlib.asynccontextmanager
async def lifespan(head: Head) -> AsyncIterator[None]:
    head.state.jobs = JobManager(head.reader, head.address, head.node_id)
    yield


async def submit(request: Request) -> Response:
    id = await _call(_jobs(request).submit, await read_json(request, JobRequest))
    return json_reply({"job_id": id, "submission_id": id})


async def list_jobs(request: Request) -> Response:
    return discreet_reply(request, await _call(_jobs(request).describe_all))


async def describe(request: Request) -> Response:
    return discreet_reply(request, await _call(_jobs(request).describe, _id(request)))


async def stop(request: Request) -> Response:
    return json_reply({"stopped": await _call(_jobs(request).stop, _id(request))})


async def delete(request: Request) -> Response:
    await _call(_jobs(request).delete, _id(request))
    return json_reply({"deleted": True})


async def read_logs(request: Request) -> Response:
    job = await _call(_jobs(request).find, _id(request))
    data, _, _ = await _call(_jobs(request).read_log, job, _first_offset(request), 2 * logs.KEPT)
    return json_reply({"logs": data.decode(errors="replace")})


async def tail_logs(socket: WebSocket) -> None:
    try:
        job, offset = await _call(_jobs(socket).find, _id(socket)), _first_offset(socket)
    except HTTPException as error:
        await socket.send_denial_response(PlainTextResponse(error.detail, error.status_code))
        return
    await socket.accept()
    # Only a read shows that the client of a silent job has left.
    left = asyncio.ensure_future(socket.receive())
    try:
        with contextlib.suppress(WebSocketDisconnect):
            await _send_output(socket, job, offset, left)
    finally:
        left.cancel()


async def _send_output(socket: WebSocket, job: Job, offset: int, left: asyncio.Future[Any]) -> None:
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode
    pause = _SHORTEST_PAUSE
    while not left.done():
        data, is_over = b"", False
        # The job goes on while control is away, and so does this.
        with contextlib.suppress(ConnectionError):
            data, offset, is_over = await _call(_jobs(socket).read_log, job, offset, _FRAME_BYTES)
        if text := decode(data, is_over):
            await socket.send_text(text)
        if is_over:
            await socket.close()
            return
        pause = _SHORTEST_PAUSE if data else min(1.2 * pause, _LONGEST_PAUSE)
        if not data:
            await asyncio.wait([left], timeout=pause)


async def find_package(request: Request) -> Response:
    uri = await _call(packages.uri_of, request.path_params["name"])
    if not await _call(packages.pin, head_of(request).reader, uri):
        raise HTTPException(404, f"Package {uri} does not exist")
    return Response()


async def store_package(request: Request) -> Response:
    uri = await _call(packages.uri_of, request.path_params["name"])
    await _call(packages.store, head_of(request).reader, uri, await request.body())
    return Response()


async def _call(function: Callable[..., T], *arguments: object) -> T:
    try:
        return await asyncio.to_thread(function, *arguments)
    except UnknownJob as error:
        raise HTTPException(404, str(error)) from None
    except ValueError as error:
        raise HTTPException(400, str(error)) from None


def _jobs(connection: HTTPConnection) -> JobManager:
    manager: JobManager = head_of(connection).state.jobs
    return manager


def _id(connection: HTTPConnection) -> str:
    return str(connection.path_params["id"])


def _first_offset(connection: HTTPConnection) -> int:
    last = connection.query_params.get("last")
    if last is not None and not (last.isdecimal() and len(last) < 19 and int(last)):
        raise HTTPException(400, "last must be a positive number of bytes")
    return -int(last or 0)


ROUTES = [
    Route("/api/jobs/", submit, methods=["POST"]),
    Route("/api/jobs/", list_jobs),
    Route("/api/jobs/{id}", describe),
    Route("/api/jobs/{id}", delete, methods=["DELETE"]),
    Route("/api/jobs/{id}/stop", stop, methods=["POST"]),
    Route("/api/jobs/{id}/logs", read_logs),
    WebSocketRoute("/api/jobs/{id}/logs/tail", tail_logs),
    Route("/api/packages/gcs/{name}", find_package),
    Route("/api/packages/gcs/{name}", store_package, methods=["PUT"], max_body_size=PACKAGE_LIMIT),
]
