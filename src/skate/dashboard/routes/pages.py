"""The dashboard's files, and what the libraries publish for their pages."""

from pathlib import Path
from typing import Final

import msgspec
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from skate.dashboard.head import head_of
from skate.dashboard.lookup import NAMESPACE
from skate.dashboard.replies import discreet_reply, json_reply
from skate.state.reader import Reader

_STATIC: Final = Path(__file__).parent.parent / "static"


async def get_index(_: Request) -> Response:
    return FileResponse(_STATIC / "index.html")


async def list_pages(_: Request) -> Response:
    return json_reply(sorted(path.stem for path in _STATIC.glob("pages/*.js")))


async def get_published(request: Request) -> Response:
    """Return the JSON values under `<library>/` in the namespace `dashboard`, by their keys."""
    library = f"{request.path_params['library']}/"
    prefix = library + request.query_params.get("prefix", "")

    def read(reader: Reader) -> dict[str, msgspec.Raw]:
        return {
            key.decode().removeprefix(library): msgspec.Raw(value)
            for key in reader.kv_list(prefix, NAMESPACE)
            if (value := reader.kv_get(key, NAMESPACE))
        }

    return discreet_reply(request, await head_of(request).read(read))


ROUTES = [
    Route("/", get_index),
    Route("/api/pages", list_pages),
    Route("/api/published/{library}", get_published),
    Mount("/static", StaticFiles(directory=_STATIC)),
]
