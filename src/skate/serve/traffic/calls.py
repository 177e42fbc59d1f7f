"""A call through a handle: a request that any thread or event loop can wait for."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from skate.engine import ray
from skate.serve.context import RequestContext
from skate.serve.exceptions import RayServeException, RequestCancelledError
from skate.serve.traffic import home
from skate.serve.traffic.link import Request
from skate.serve.traffic.protocol import CREDIT, new_request_id, unpack
from skate.serve.traffic.router import Router


class Call(Request):
    __slots__ = ("_error", "_parent", "_report", "_waiters", "ended", "items", "result", "router")

    def __init__(
        self, router: Router, parent: RequestContext | None, model_id: str, work: tuple[Any, ...]
    ) -> None:
        super().__init__(parent.request_id if parent else new_request_id(), model_id, work)
        self.router = router
        self.ended = False
        self.result: Any = None
        self.items: deque[Any] = deque()
        self._error: BaseException | None = None
        self._report: tuple[str, Any] | None = None
        # Each is called once at the next news. No lock guards them: a waiter enlists and then looks
        # again, and the router's loop makes a change and then calls them.
        self._waiters: deque[Callable[[], object]] = deque()
        self._parent = parent
        if parent:
            parent.children.add(self)

    def on_item(self, item: Any) -> None:
        if not self.ended:
            self.items.append(item)
            self._notify()

    def on_done(self, result: Any) -> None:
        self.result = result
        self._end()

    def on_failed(self, report: tuple[str, Any]) -> None:
        if not self.ended:
            self._report = report
            self._end()

    def on_error(self, error: BaseException) -> None:
        if not self.ended:
            self._error = error
            self._end()

    def cancel(self) -> None:
        if not self.ended:
            self.cancelled = True
            self.router.mailbox.run(self.abandon)

    def abandon(self) -> None:
        if not self.ended:
            self.items.clear()
            self.on_error(RequestCancelledError(self.request_id))
            self.router.cancel(self)

    def raise_if_failed(self) -> None:
        if self._report and not self._error:
            text, packed = self._report
            try:
                cause = unpack(packed)
            except Exception as error:
                cause = RayServeException(f"The exception could not be unpickled: {error}")
            name = f"{self.router.key[1]}.{self.work[0]}"
            self._error = ray.exceptions.RayTaskError(name, text, cause).as_instanceof_cause()
        if self._error:
            raise self._error.with_traceback(None)

    def take_item(self) -> Any:
        item = self.items.popleft()
        if credit := self.consume(item):
            self.router.mailbox.run(self.tell, CREDIT, credit)
        return item

    def has_news(self) -> bool:
        return self.ended or bool(self.items)

    def wait(self, timeout: float | None) -> None:
        if asyncio._get_running_loop():
            raise RuntimeError("This would block a running event loop; use `await` or `async for`")
        while not self.has_news():
            gate = threading.Lock()
            gate.acquire()
            self._waiters.append(gate.release)
            if not self.has_news() and not gate.acquire(timeout=-1 if timeout is None else timeout):
                raise TimeoutError(f"Request {self.request_id} had no answer in {timeout} s")

    async def wait_async(self) -> None:
        loop = asyncio.get_running_loop()
        mailbox = home.mailbox_of(loop)
        while not self.has_news():
            news = loop.create_future()
            self._waiters.append(lambda news=news: mailbox.run(home.wake, news))  # type: ignore[misc]
            try:
                if not self.has_news():
                    await news
            except asyncio.CancelledError:
                self.cancel()
                raise

    def _end(self) -> None:
        self.ended = True
        self.work = self.work[:1]
        if self._parent:
            self._parent.children.discard(self)
        self._notify()

    def _notify(self) -> None:
        while self._waiters:
            self._waiters.popleft()()
