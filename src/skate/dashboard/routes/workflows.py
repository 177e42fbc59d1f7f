"""Workflows, read from the storages that this cluster's jobs have used, and the default one."""

import contextlib
import hashlib
from collections import Counter
from typing import Any, Final

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from skate.dashboard.head import head_of
from skate.dashboard.replies import json_reply
from skate.state.reader import Reader

_MOST_WORKFLOWS: Final = 1000
_MOST_STEPS: Final = 500


def _storages(reader: Reader) -> dict[str, str]:
    """By keys of their own, since a URL may hold a password and a request must not name a place."""
    from skate.workflow.client import NAMESPACE
    from skate.workflow.context import Settings
    from skate.workflow.storage import location

    stored = (reader.kv_get(key, NAMESPACE) for key in reader.kv_list("settings:", NAMESPACE))
    used = {msgspec.json.decode(each, type=Settings).storage for each in stored if each}
    return {
        hashlib.sha256(storage.encode()).hexdigest()[:12]: storage
        for storage in sorted({*used, location.default_storage()})
        # A folder on another machine is out of reach.
        if location.is_postgres(storage) or location.has_workflows(storage)
    }


def _list(reader: Reader) -> list[dict[str, Any]]:
    from skate.workflow import WorkflowError
    from skate.workflow.storage.location import shown
    from skate.workflow.storage.store import Store

    found = []
    for key, storage in _storages(reader).items():
        workflows, error = [], None
        try:
            with contextlib.closing(Store(storage)) as store:
                workflows = store.all()
        except (WorkflowError, ImportError) as problem:
            error = str(problem)
        found.append(
            {
                "key": key,
                "name": shown(storage),
                "error": error,
                "counts": Counter(workflow.status.value for workflow in workflows),
                "workflows": [each.summary() for each in workflows[::-1][:_MOST_WORKFLOWS]],
            }
        )
    return found


def _describe(reader: Reader, key: str, workflow_id: str) -> object:
    from skate.workflow import WorkflowNotFoundError, WorkflowStorageError, history
    from skate.workflow.storage.store import Store

    if not (storage := _storages(reader).get(key)):
        raise HTTPException(404, "No job of this cluster has used that storage.")
    try:
        with contextlib.closing(Store(storage)) as store:
            return history.describe(store, workflow_id, _MOST_STEPS)
    except WorkflowNotFoundError as error:
        raise HTTPException(404, str(error)) from None
    except WorkflowStorageError as error:
        raise HTTPException(503, str(error)) from None


async def workflows(request: Request) -> Response:
    return json_reply(await head_of(request).read(_list))


async def workflow(request: Request) -> Response:
    key, workflow_id = request.path_params["storage"], request.query_params.get("id", "")
    return json_reply(await head_of(request).read(_describe, key, workflow_id))


ROUTES = [Route("/api/workflows", workflows), Route("/api/workflows/{storage}", workflow)]
