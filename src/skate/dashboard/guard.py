"""Decides which requests reach a route, and adds the headers that confine a page."""

import base64
import hashlib
import hmac
import html
import ipaddress
import time
from typing import Final

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from skate.dashboard.sessions import Sessions

HEALTH_PATHS: Final = ("/api/healthz", "/api/gcs_healthz", "/api/local_raylet_healthz")
SIGN_IN_PATH: Final = "/sign-in"
MAX_HEADER_BYTES: Final = 64 * 1024
HEADERS_TOO_LONG: Final = f"The headers are longer than {MAX_HEADER_BYTES} bytes."
_SIGNED_IN: Final = "skate.signed_in"

# A browser that is turned away can fetch no style sheet, so this one is in the page.
_NOTICE_STYLE: Final = (
    ":root{color-scheme:light dark;font:16px/1.5 system-ui,sans-serif}"
    "body{max-width:32rem;margin:22vh auto;padding:1rem}"
    "pre{padding:.8rem 1rem;border-radius:8px;background:#8882}"
)
_STYLE_HASH: Final = base64.b64encode(hashlib.sha256(_NOTICE_STYLE.encode()).digest()).decode()
_POLICY: Final = (
    f"default-src 'none'; script-src 'self'; style-src 'self' 'sha256-{_STYLE_HASH}'; "
    "img-src 'self' data:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS: Final = [
    (b"content-security-policy", _POLICY.encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"cache-control", b"private, no-cache"),
]


class Guard:
    def __init__(self, app: ASGIApp, token: bytes, sessions: Sessions, on_loopback: bool) -> None:
        self._app = app
        self._token = token
        self._sessions = sessions
        self._on_loopback = on_loopback

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_confined(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS]
            await send(message)

        app = self._app
        if scope["type"] != "lifespan" and scope["path"] not in HEALTH_PATHS:
            request = HTTPConnection(scope)
            try:
                _check_size(scope)
                self._check_site(request)
                if scope["path"] != SIGN_IN_PATH:
                    self._check_credentials(request)
            except HTTPException as error:
                app = refusal(request, error.status_code, error.detail)
        await app(scope, receive, send_confined)

    def _check_site(self, request: HTTPConnection) -> None:
        headers = request.headers
        host = headers.get("host", "").lower()
        # Elsewhere its names are unknown to us, and a page that rebinds its own has no cookie.
        if self._on_loopback and not _cannot_be_rebound(host):
            raise HTTPException(403, "The Host header must be localhost or an IP address.")
        is_own = headers.get("origin", f"http://{host}") in (f"http://{host}", f"https://{host}")
        is_embedded = headers.get("sec-fetch-site") in ("cross-site", "same-site") and (
            headers.get("sec-fetch-dest") != "document"
        )
        if not is_own or is_embedded:
            raise HTTPException(403, "The request's Origin is another site.")

    def _check_credentials(self, request: HTTPConnection) -> None:
        offered = _offered_tokens(request)
        if any(hmac.compare_digest(token, self._token) for token in offered):
            return
        # Before a wrong token counts, since Ray's dashboard may have left its cookie on this host.
        session = request.cookies.get(self._sessions.cookie_name, "")
        if self._sessions.is_valid(session, time.time()):
            if request.scope.get("method", "GET") in ("GET", "HEAD"):
                request.scope[_SIGNED_IN] = True
                return
            raise HTTPException(403, "A browser's session may only read; this needs the token.")
        if offered:
            raise HTTPException(403, "Forbidden: the token is not this cluster's.")
        if _wants_page(request):
            raise HTTPException(401, "This browser is not signed in.")
        raise HTTPException(401, "Unauthorized: send `Authorization: Bearer <token>`.")


def lacks_token(request: HTTPConnection) -> bool:
    """Whether it has only a browser's session, and so must not be shown secrets."""
    return _SIGNED_IN in request.scope


def refusal(request: HTTPConnection, status: int, reason: str) -> Response:
    headers = {"www-authenticate": "Bearer"} if status == 401 else {}
    if not _wants_page(request):
        return PlainTextResponse(reason, status, headers)
    page = (
        '<!doctype html><html lang="en"><title>Sign in to skate</title>'
        f'<link rel="icon" href="data:,"><style>{_NOTICE_STYLE}</style>'
        f"<h1>Sign in to skate</h1><p>{html.escape(reason)} For a link that signs you in, run this "
        "on a machine that has the cluster's token:</p><pre>skate dashboard</pre>"
    )
    return HTMLResponse(page, status, headers)


def _check_size(scope: Scope) -> None:
    if sum(len(name) + len(value) for name, value in scope["headers"]) > MAX_HEADER_BYTES:
        raise HTTPException(400, HEADERS_TOO_LONG)


def _wants_page(request: HTTPConnection) -> bool:
    return "text/html" in request.headers.get("accept", "")


def _offered_tokens(request: HTTPConnection) -> list[bytes]:
    """A proxy on the way may use `Authorization` for itself, so each place counts."""
    offered = [request.cookies.get("ray-authentication-token", "")]
    for name in ("authorization", "x-ray-authorization"):
        scheme, _, token = request.headers.get(name, "").partition(" ")
        if scheme.lower() == "bearer":
            offered.append(token.strip())
    return [token.encode("latin-1") for token in offered if token]


def _cannot_be_rebound(host: str) -> bool:
    """Whether no other site can have this name."""
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")
    return True
