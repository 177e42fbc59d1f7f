"""`serve.ingress`: an ASGI application, such as FastAPI's, in front of a deployment's class."""

import asyncio
import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, Final

from skate.serve.context import get_replica_context
from skate.serve.exceptions import BackPressureError, DeploymentUnavailableError
from skate.serve.traffic import home
from skate.serve.traffic.responses import status_for

_APP: Final = "_serve_asgi_app"
_BUILDER: Final = "__serve_build_asgi_app__"


def ingress(app: Any = None) -> Callable[..., Any]:
    """Send a class's HTTP requests to `app`, or to what the function `app` returns in the replica.

    A method that is a route of a FastAPI application gets the replica's instance as `self`.
    """

    def decorate(cls: Any = None) -> Any:
        cls = cls or type("ASGIIngressDeployment", (), {})
        if not inspect.isclass(cls):
            raise ValueError("serve.ingress decorates a class, and goes below serve.deployment")
        if issubclass(cls, Callable):  # type: ignore[arg-type]
            raise ValueError(f"{cls.__name__} has an ingress, so it cannot have __call__ too")
        if app is None and not hasattr(cls, _BUILDER):
            raise ValueError(f"serve.ingress needs an application, or a method {_BUILDER}")
        for routes, index, route in _api_routes(app):
            if _is_method_of(cls, route.endpoint) and not hasattr(route.endpoint, "of_instance"):
                routes[index] = _with_endpoint(route, _of_instance(route.endpoint))
        names = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
        return type(cls.__name__, (cls,), {**names, _APP: (app,)})

    return decorate


def docs_path(code: Any) -> str | None:
    return getattr(getattr(code, _APP, (None,))[0], "docs_url", None)


class Mounted:
    """An application in a replica, with its lifespan."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._state: dict[str, Any] = {}
        self._events: asyncio.Queue[dict[str, str]] = asyncio.Queue()
        self._replies: asyncio.Queue[dict[str, str]] = asyncio.Queue()
        self._lifespan = home.spawn(self._live())

    def __call__(self, scope: Any, receive: Any, send: Any) -> Any:
        scope["state"] = self._state.copy()
        return self._app(scope, receive, send)

    async def start(self) -> None:
        await self._tell("startup")

    async def stop(self) -> None:
        await self._tell("shutdown")

    async def _tell(self, event: str) -> None:
        if not self._lifespan.done():
            self._events.put_nowait({"type": f"lifespan.{event}"})
            if (reply := await self._replies.get())["type"].endswith(".failed"):
                raise RuntimeError(f"The application's {event} failed:\n{reply.get('message')}")

    async def _live(self) -> None:
        scope = {"type": "lifespan", "asgi": {"version": "3.0"}, "state": self._state}
        # By ASGI's rules, an application that raises without a reply has no lifespan.
        with contextlib.suppress(Exception):
            await self._app(scope, self._events.get, self._replies.put)
        self._replies.put_nowait({"type": "ended"})


async def mount(instance: Any) -> Mounted | None:
    if not hasattr(instance, _APP):
        return None
    (app,) = getattr(instance, _APP)
    if hasattr(instance, _BUILDER):
        app = getattr(instance, _BUILDER)()
    elif inspect.isfunction(app) and len(inspect.signature(app).parameters) < 3:
        app = app()
    app = await app if inspect.isawaitable(app) else app
    # Classes may share an application, and each serves only its own methods.
    for routes, _, route in list(_api_routes(app)):
        if hasattr(route.endpoint, "of_instance") and not _is_method_of(
            type(instance), route.endpoint
        ):
            routes.remove(route)
    for error in (BackPressureError, DeploymentUnavailableError):
        getattr(app, "exception_handlers", {}).setdefault(error, _report_overload)
    mounted = Mounted(app)
    await mounted.start()
    return mounted


async def _report_overload(_: Any, error: Exception) -> Any:
    from starlette.responses import Response

    status, headers, body = status_for(error)
    return Response(body, status, {name.decode(): value.decode() for name, value in headers})


def _api_routes(app: Any) -> Iterator[tuple[list[Any], int, Any]]:
    """Yield each of FastAPI's routes, those of included routers too, with its list and index."""
    routing = sys.modules.get("fastapi.routing")
    routes = getattr(app, "routes", []) if routing else []
    for index, route in enumerate(routes):
        if routing and isinstance(route, routing.APIRoute | routing.APIWebSocketRoute):
            yield routes, index, route
        else:
            yield from _api_routes(getattr(route, "original_router", None))


def _is_method_of(cls: type, function: Any) -> bool:
    # A class that is pickled by value loses the rest of its qualified name.
    owner = getattr(function, "__qualname__", "").split(".")[-2:-1]
    return any([base.__name__] == owner for base in cls.__mro__)


def _with_endpoint(route: Any, endpoint: Any) -> Any:
    """Make a route again, since FastAPI reads an endpoint's signature only then."""
    names = inspect.signature(type(route)).parameters
    settings = {name: getattr(route, name) for name in names if hasattr(route, name)}
    return type(route)(**{**settings, "endpoint": endpoint})


def _of_instance(method: Any) -> Any:
    """Return a function of the same kind that calls the method on the replica's instance."""

    def call(**arguments: Any) -> Any:
        return method(get_replica_context().servable_object, **arguments)

    async def call_async(**arguments: Any) -> Any:
        return await call(**arguments)

    def iterate(**arguments: Any) -> Any:
        yield from call(**arguments)

    async def iterate_async(**arguments: Any) -> Any:
        async with contextlib.aclosing(call(**arguments)) as items:
            async for item in items:
                yield item

    kinds = {
        inspect.iscoroutinefunction: call_async,
        inspect.isasyncgenfunction: iterate_async,
        inspect.isgeneratorfunction: iterate,
    }
    endpoint: Any = next((function for is_kind, function in kinds.items() if is_kind(method)), call)
    try:
        # Now, since a name that only an annotation uses does not travel to the replica.
        signature = inspect.signature(method, eval_str=True)
    except NameError:
        signature = inspect.signature(method)
    if not signature.parameters:
        raise ValueError(f"{method.__qualname__} is a route of a class, so it must take `self`")
    endpoint.__signature__ = signature.replace(parameters=[*signature.parameters.values()][1:])
    endpoint.__name__, endpoint.__qualname__ = method.__name__, method.__qualname__
    endpoint.__doc__, endpoint.of_instance = method.__doc__, True
    return endpoint
