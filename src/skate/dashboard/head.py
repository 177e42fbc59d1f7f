"""What a route knows of the head that it serves."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Final, TypeVar

from starlette.datastructures import State
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection

from skate.dashboard.launch import Settings
from skate.state.reader import Reader

T = TypeVar("T")

# A node that does not respond holds up each question to it for seconds.
_MOST_READS_AT_ONCE: Final = 32


class Head:
    def __init__(self, settings: Settings) -> None:
        self.address = settings.address
        self.node_id = settings.node_id
        # For quick questions from any thread.
        self.reader = Reader(self.address)
        # For what the `lifespan` of a module of routes makes.
        self.state = State()
        self._threads = ThreadPoolExecutor(_MOST_READS_AT_ONCE)
        self._of_thread = threading.local()

    async def read(self, function: Callable[..., T], *arguments: object) -> T:
        """Call `function(reader, *arguments)` on a thread, with a reader that nobody else has."""

        def call() -> T:
            if not hasattr(self._of_thread, "reader"):
                self._of_thread.reader = Reader(self.address)
            return function(self._of_thread.reader, *arguments)

        try:
            return await asyncio.wrap_future(self._threads.submit(call))
        except ValueError as error:
            raise HTTPException(400, str(error)) from None


def head_of(connection: HTTPConnection) -> Head:
    head: Head = connection.app.state.head
    return head
