"""The one event loop on which a process's routers live, and the way to it from other threads.

In a proxy or a replica it is the loop that serves requests, so a call crosses no thread. Anywhere
else it has a thread of its own, and so outlives the user's loops.
"""

import asyncio
import contextlib
import contextvars
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any

from skate.extras import import_from_extra


class Mailbox:
    """Runs functions on a loop, waking it once for however many are posted meanwhile."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = weakref.ref(loop)
        self._posted: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._rung = False

    def run(self, function: Callable[..., object], *args: Any) -> None:
        """Call the function now if this is the loop's thread, and otherwise soon."""
        if asyncio._get_running_loop() is self._loop():
            function(*args)
        else:
            self.post(function, *args)

    def post(self, function: Callable[..., object], *args: Any) -> None:
        self._posted.append((function, args))
        if not self._rung and (loop := self._loop()):
            self._rung = True
            with contextlib.suppress(RuntimeError):  # The loop has been closed.
                loop.call_soon_threadsafe(self._drain)

    def _drain(self) -> None:
        self._rung = False
        # No more than are here now, so that a busy thread cannot keep the loop to itself.
        for _ in range(len(self._posted)):
            function, args = self._posted.popleft()
            function(*args)


_mailboxes: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, Mailbox]
_mailboxes = weakref.WeakKeyDictionary()
_home: asyncio.AbstractEventLoop | None = None
_starting = threading.Lock()
_tasks: set[asyncio.Task[Any]] = set()


def mailbox_of(loop: asyncio.AbstractEventLoop) -> Mailbox:
    return _mailboxes.get(loop) or _mailboxes.setdefault(loop, Mailbox(loop))


def adopt_running_loop() -> None:
    global _home
    _home = asyncio.get_running_loop()


def loop() -> asyncio.AbstractEventLoop:
    global _home
    with _starting:
        if _home is None:
            _home = import_from_extra("uvloop", "serve").new_event_loop()
            threading.Thread(target=_home.run_forever, name="skate-serve", daemon=True).start()
        return _home


def spawn(work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
    """Start a task that belongs to no request, and keep it from being collected."""
    task = asyncio.get_running_loop().create_task(work, context=contextvars.Context())
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task


def wake(future: "asyncio.Future[None] | None") -> None:
    if future and not future.done():
        future.set_result(None)


class Vigil:
    """Holds the call by which the controller learns of an actor's end.

    The next controller's call releases a dead one's, which would keep its socket open for ever.
    """

    def __init__(self) -> None:
        self._call: asyncio.Future[None] | None = None

    async def keep(self) -> None:
        self.end()
        self._call = asyncio.get_running_loop().create_future()
        await self._call

    def end(self) -> None:
        wake(self._call)


def _forget() -> None:
    global _home, _starting
    _home, _starting = None, threading.Lock()


os.register_at_fork(after_in_child=_forget)
