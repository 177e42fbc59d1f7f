"""Ray Serve's REST API, which `skate serve` and Ray's own `serve` command use."""

import asyncio
import sys
from subprocess import PIPE
from typing import Final

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from skate import version
from skate.dashboard.head import head_of
from skate.dashboard.replies import discreet_reply, json_reply
from skate.typed_input import MAX_FILE_BYTES

_PATH: Final = "/api/serve/applications/"
_NOT_RUNNING: Final = b'{"proxies": {}, "applications": {}, "target_capacity": null}'
# As in `skate.serve.command`, which this server is spared from importing.
_REFUSED: Final = 3


async def describe(request: Request) -> Response:
    """The controller leaves its status in the store, so this works while it restarts."""
    details = await head_of(request).read(lambda r: r.kv_get("serve/details", "dashboard"))
    return discreet_reply(request, msgspec.Raw(details or _NOT_RUNNING))


async def change(request: Request) -> Response:
    action = "apply" if request.method == "PUT" else "shutdown"
    body = await request.body()
    command = (sys.executable, "-m", "skate.serve.command", head_of(request).address, action)
    driver = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE, stderr=PIPE)
    refusal, traceback = await driver.communicate(body)
    if driver.returncode == _REFUSED:
        raise HTTPException(400, refusal.decode(errors="replace").strip())
    if driver.returncode:
        raise HTTPException(500, traceback.decode(errors="replace").strip())
    return Response()


async def get_version(request: Request) -> Response:
    ray = {"ray_version": version.RAY_VERSION, "ray_commit": version.RAY_COMMIT}
    return json_reply({"version": "4", **ray})


ROUTES = [
    Route(_PATH, describe),
    Route(_PATH, change, methods=["PUT", "DELETE"], max_body_size=MAX_FILE_BYTES),
    Route("/api/ray/version", get_version),
]
