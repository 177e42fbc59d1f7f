"""Puts the routes together behind the guard."""

import contextlib
import importlib
import pkgutil
import time
from collections.abc import AsyncIterator
from typing import Final

from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp

from skate.dashboard import routes
from skate.dashboard.guard import Guard
from skate.dashboard.head import Head
from skate.dashboard.launch import Settings
from skate.dashboard.sessions import Sessions

# For a route that sets no limit of its own.
MAX_BODY_BYTES: Final = 2**20


def make_app(settings: Settings, token: bytes, on_loopback: bool) -> ASGIApp:
    head = Head(settings)
    names = [module.name for module in pkgutil.iter_modules(routes.__path__)]
    modules = [importlib.import_module(f"{routes.__name__}.{name}") for name in names]

    @contextlib.asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as stack:
            for module in modules:
                if hasattr(module, "lifespan"):
                    await stack.enter_async_context(module.lifespan(head))
            yield

    app = Starlette(
        routes=[route for module in modules for route in module.ROUTES],
        lifespan=lifespan,
        max_body_size=MAX_BODY_BYTES,
        exception_handlers={
            ConnectionError: _unavailable,
            TimeoutError: _unavailable,
            ClientDisconnect: lambda *_: Response(status_code=400),
        },
    )
    app.state.head = head
    head.state.sessions = Sessions(token, settings.first_code, time.time())
    return Guard(app, token, head.state.sessions, on_loopback)


async def _unavailable(_: Request, error: Exception) -> Response:
    return PlainTextResponse(str(error), 503)
