"""The health check, the version, and signing in."""

import time

from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route

from skate import version
from skate.dashboard.guard import HEALTH_PATHS, SIGN_IN_PATH, refusal
from skate.dashboard.head import head_of
from skate.dashboard.replies import json_reply
from skate.dashboard.sessions import SESSION_SECONDS, Sessions
from skate.state.reader import Reader


async def check_health(request: Request) -> Response:
    try:
        await head_of(request).read(Reader.kv_get, "")
    except OSError:  # Its text has an address, and this reader may be anybody.
        return PlainTextResponse("The head's control process does not answer.", 503)
    return PlainTextResponse("success")


async def get_version(request: Request) -> Response:
    return json_reply(
        {
            "version": "4",
            "ray_version": version.RAY_VERSION,
            "ray_commit": version.RAY_COMMIT,
            "session_name": f"session_{head_of(request).node_id[:16]}",
            "skate_version": version.__version__,
        }
    )


async def make_code(request: Request) -> Response:
    return json_reply({"code": head_of(request).state.sessions.new_code(time.time())})


async def sign_in(request: Request) -> Response:
    sessions: Sessions = head_of(request).state.sessions
    response, now = RedirectResponse("./", 303), time.time()
    if session := sessions.redeem(request.query_params.get("code", ""), now):
        name, secure = sessions.cookie_name, request.url.is_secure
        response.set_cookie(name, session, SESSION_SECONDS, secure=secure, httponly=True)
    elif not sessions.is_valid(request.cookies.get(sessions.cookie_name, ""), now):
        return refusal(request, 403, "This link has been used, or is too old.")
    return response


ROUTES = [
    *(Route(path, check_health) for path in HEALTH_PATHS),
    Route("/api/version", get_version),
    Route("/api/sign-in-codes", make_code, methods=["POST"]),
    Route(SIGN_IN_PATH, sign_in),
]
