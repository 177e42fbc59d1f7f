"""What a route knows of the head that it serves."""

import asyncio
from typing import Any, TypeVar

from starlette.datastructures import State
from starlette.requests import HTTPConnection

from skate.dashboard import lookup
from skate.dashboard.launch import Settings
from skate.wire.control_messages import Keys, KeyValue, KvDelete, KvGet, KvList, KvPut
from skate.wire.messages import Answer

A = TypeVar("A", bound=Answer)


class Head:
    """Whatever asks control raises ConnectionError while control is away."""

    def __init__(self, settings: Settings) -> None:
        self.address = settings.address
        self.node_id = settings.node_id
        self.url = settings.url
        # For files that outlast the head. Whoever needs it makes it.
        self.folder = settings.folder
        # For what the `lifespan` of a module of routes makes.
        self.state = State()

    async def ask(self, answer: type[A], request: Any, *fields: object) -> A:
        return await asyncio.to_thread(lookup.ask, self.address, answer, request, *fields)

    async def kv_get(self, key: str, namespace: str) -> bytes | None:
        return (await self.ask(KeyValue, KvGet, _space(namespace), key.encode())).value

    async def kv_put(self, key: str, value: bytes, namespace: str) -> None:
        await self.ask(Keys, KvPut, _space(namespace), key.encode(), value, True)

    async def kv_delete(self, key: str, namespace: str) -> None:
        await self.ask(Keys, KvDelete, _space(namespace), key.encode(), False)

    async def kv_items(self, prefix: str, namespace: str) -> dict[str, bytes]:
        space = _space(namespace)
        items = {}
        for key in (await self.ask(Keys, KvList, space, prefix.encode(), True)).keys:
            if (value := (await self.ask(KeyValue, KvGet, space, key)).value) is not None:
                items[key.decode(errors="replace")] = value
        return items


def head_of(connection: HTTPConnection) -> Head:
    head: Head = connection.app.state.head
    return head


def _space(namespace: str) -> bytes:
    return f"user:{namespace}".encode()
