"""A first-in, first-out queue that tasks and actors can share."""

import os
import queue
from collections.abc import Iterable
from typing import Any, Generic, TypeVar

import skate
from skate.exceptions import RayError
from skate.util.queue_actor import QueueActor

__all__ = ["Empty", "Full", "Queue"]

T = TypeVar("T")

# Each blocked caller takes one of the actor's slots, and the call that would free them needs one.
_MAX_CONCURRENCY = 100_000
_remote_queue: Any = skate.remote(QueueActor)


class Empty(queue.Empty):
    """The queue did not have what was asked for in time."""


class Full(queue.Full):
    """The queue did not have room in time."""


class Queue(Generic[T]):
    """Like `queue.Queue`, but it can be passed to tasks and actors. An actor holds the items.

    A `maxsize` of 0 or less means no limit. `actor_options` are options for that actor.
    """

    def __init__(self, maxsize: int = 0, actor_options: dict[str, Any] | None = None) -> None:
        options = {"max_concurrency": _MAX_CONCURRENCY, **(actor_options or {})}
        self.maxsize = maxsize
        self.actor: Any = _remote_queue.options(**options).remote(maxsize)

    def __len__(self) -> int:
        return self.size()

    def size(self) -> int:
        return int(skate.get(self._live_actor().qsize.remote()))

    def qsize(self) -> int:
        return self.size()

    def empty(self) -> bool:
        return self.size() == 0

    def full(self) -> bool:
        return 0 < self.maxsize <= self.size()

    def put(self, item: T, block: bool = True, timeout: float | None = None) -> None:
        """Add an item. Wait for room if `block`, up to `timeout` seconds; then raise `Full`."""
        if not skate.get(self._live_actor().put.remote(item, _patience(block, timeout))):
            raise Full

    async def put_async(self, item: T, block: bool = True, timeout: float | None = None) -> None:
        """Like `put`. If the wait is cancelled, the item is still added when there is room."""
        if not await self._live_actor().put.remote(item, _patience(block, timeout)):
            raise Full

    def put_nowait(self, item: T) -> None:
        self.put(item, block=False)

    def put_nowait_batch(self, items: Iterable[T]) -> None:
        """Add all the items in order, or add none and raise `Full`."""
        if not isinstance(items, Iterable):
            raise TypeError(f"'items' must be iterable, not {type(items).__name__}")
        batch = list(items)
        if not skate.get(self._live_actor().put_batch.remote(batch)):
            raise Full(f"No room for {len(batch)} more items in a queue of maxsize {self.maxsize}")

    def get(self, block: bool = True, timeout: float | None = None) -> T:
        """Remove an item. Wait for one if `block`, up to `timeout` seconds; then raise `Empty`."""
        with _Request(self._live_actor(), _patience(block, timeout)) as reply:
            taken: list[T] = skate.get(reply)
        return _only_item(taken)

    async def get_async(self, block: bool = True, timeout: float | None = None) -> T:
        """Like `get`. If the wait is cancelled, the item stays in the queue."""
        with _Request(self._live_actor(), _patience(block, timeout)) as reply:
            taken: list[T] = await reply
        return _only_item(taken)

    def get_nowait(self) -> T:
        return self.get(block=False)

    def get_nowait_batch(self, num_items: int) -> list[T]:
        """Remove exactly `num_items` items, or remove none and raise `Empty`."""
        if not isinstance(num_items, int):
            raise TypeError(f"'num_items' must be an int, not {type(num_items).__name__}")
        if num_items < 0:
            raise ValueError(f"'num_items' is {num_items}; use 0 or more")
        taken: list[T] = skate.get(self._live_actor().take_batch.remote(num_items))
        if len(taken) < num_items:
            raise Empty(f"The queue has fewer than {num_items} items")
        return taken

    def shutdown(self, force: bool = False, grace_period_s: float = 5) -> None:
        """End the queue's actor. Unless `force`, calls in progress get `grace_period_s` seconds."""
        if self.actor is None:
            return
        if not force:
            skate.wait([self.actor.__ray_terminate__.remote()], timeout=grace_period_s)
        skate.kill(self.actor)
        self.actor = None

    def _live_actor(self) -> Any:
        if self.actor is None:
            raise RuntimeError("This queue has been shut down")
        return self.actor


class _Request:
    """A request for one item, which is taken back if its caller is interrupted or cancelled."""

    __slots__ = ("_actor", "_reply", "_ticket")

    def __init__(self, actor: Any, timeout: float | None) -> None:
        self._actor = actor
        self._ticket = os.urandom(8)
        self._reply = actor.take.remote(self._ticket, timeout)

    def __enter__(self) -> Any:
        return self._reply

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # GeneratorExit comes from the garbage collector, where no call is safe.
        if error is None or isinstance(error, RayError | GeneratorExit):
            return
        if skate.is_initialized():
            self._actor.abandon.remote(self._ticket, [self._reply])


def _patience(block: bool, timeout: float | None) -> float | None:
    if not block:
        return 0
    if timeout is not None and timeout < 0:
        raise ValueError(f"'timeout' must be a non-negative number, not {timeout}")
    return timeout


def _only_item(taken: list[T]) -> T:
    if not taken:
        raise Empty
    return taken[0]
