"""JSON in and out of routes."""

from typing import TypeVar

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from skate.typed_input import parse_json

T = TypeVar("T")


def json_reply(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")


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
