"""JSON in and out of routes."""

from typing import Any, TypeVar

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from skate.dashboard.guard import lacks_token
from skate.typed_input import parse_json

T = TypeVar("T")


def json_reply(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")


def discreet_reply(request: Request, value: object) -> Response:
    """Reply with JSON. Runtime environments hold passwords, so only the token gets to see them."""
    content = msgspec.json.encode(value)
    if lacks_token(request) and b'"runtime_env"' in content:
        return json_reply(_without_environments(msgspec.json.decode(content)))
    return json_reply(msgspec.Raw(content))


def _without_environments(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_without_environments, value))
    if isinstance(value, dict):
        return {
            k: None if k == "runtime_env" else _without_environments(v) for k, v in value.items()
        }
    return value


async def read_json(request: Request, kind: type[T]) -> T:
    try:
        return parse_json(await request.body(), kind, "The request's body")
    except ValueError as error:
        raise HTTPException(400, str(error)) from None


def read_query(request: Request, kind: type[T]) -> T:
    try:
        return msgspec.convert(dict(request.query_params), kind, strict=False)
    except msgspec.ValidationError as error:
        raise HTTPException(400, f"The request's query: {error}") from None
