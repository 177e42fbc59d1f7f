"""A pool that shares work among existing actors, one call to each at a time."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import skate
from skate.exceptions import ActorDiedError, RayTaskError

V = TypeVar("V")


class ActorPool:
    """Gives each value to a free actor. An actor is free again once its result has been taken.

    >>> pool = ActorPool([Doubler.remote(), Doubler.remote()])
    >>> list(pool.map(lambda actor, value: actor.double.remote(value), [1, 2, 3]))
    [2, 4, 6]
    """

    def __init__(self, actors: Iterable[Any]) -> None:
        self._idle_actors = list(actors)
        # Oldest first: a reference to wait on -> the actor, and all that its call returned.
        self._running: OrderedDict[Any, tuple[Any, Any]] = OrderedDict()
        self._backlog: deque[tuple[Callable[[Any, Any], Any], Any]] = deque()

    def map(self, fn: Callable[[Any, V], Any], values: Iterable[V]) -> Iterator[Any]:
        """Call `fn(actor, value)` for each value, and give the results in the same order.

        Results of earlier submissions that were not taken are dropped.
        """
        self._start_over(fn, values)
        return self._results(self.get_next)

    def map_unordered(self, fn: Callable[[Any, V], Any], values: Iterable[V]) -> Iterator[Any]:
        """Like `map`, but give each result as soon as it is ready."""
        self._start_over(fn, values)
        return self._results(self.get_next_unordered)

    def submit(self, fn: Callable[[Any, V], Any], value: V) -> None:
        """Call `fn(actor, value)` once an actor is free. It must return the call's reference."""
        if not self._idle_actors:
            self._backlog.append((fn, value))
            return
        returned = fn(self._idle_actors[-1], value)
        ref = returned[0] if isinstance(returned, list) else returned
        self._running[ref] = (self._idle_actors.pop(), returned)

    def has_next(self) -> bool:
        """Whether there is a result to take, ready or not."""
        return bool(self._running)

    def get_next(self, timeout: float | None = None, ignore_if_timedout: bool = False) -> Any:
        """Take the result of the oldest submission.

        After a `TimeoutError` it can be asked for again, unless `ignore_if_timedout` dropped it.
        """
        ref = self._oldest()
        if timeout is not None:
            self._first_ready([ref], timeout, ignore_if_timedout)
        return self._take(ref)

    def get_next_unordered(
        self, timeout: float | None = None, ignore_if_timedout: bool = False
    ) -> Any:
        """Take any ready result. On a timeout, `ignore_if_timedout` drops the oldest submission."""
        self._oldest()
        return self._take(self._first_ready(list(self._running), timeout, ignore_if_timedout))

    def has_free(self) -> bool:
        """Whether a submission would start at once."""
        return bool(self._idle_actors) and not self._backlog

    def pop_idle(self) -> Any:
        """Remove a free actor from the pool and return it; None if all are busy."""
        return self._idle_actors.pop() if self.has_free() else None

    def push(self, actor: Any) -> None:
        """Add an actor to the pool."""
        if actor in self._idle_actors or any(actor == busy for busy, _ in self._running.values()):
            raise ValueError(f"{actor} already belongs to this ActorPool")
        self._employ(actor)

    def _start_over(self, fn: Callable[[Any, V], Any], values: Iterable[V]) -> None:
        while self._running:
            self._release(self._oldest())
        for value in values:
            self.submit(fn, value)

    def _results(self, take_next: Callable[[], Any]) -> Iterator[Any]:
        while self._running:
            yield take_next()

    def _oldest(self) -> Any:
        for ref in self._running:
            return ref
        raise StopIteration("The ActorPool has no more results")

    def _first_ready(self, refs: list[Any], timeout: float | None, drop_if_late: bool) -> Any:
        ready, _ = skate.wait(refs, timeout=timeout)
        if ready:
            return ready[0]
        message = f"Timed out waiting for result after {timeout} s"
        if drop_if_late:
            self._release(refs[0])
            message += f"; the call behind {refs[0]} is now ignored"
        raise TimeoutError(message)

    def _take(self, ref: Any) -> Any:
        # The call stays in the pool until `get` ends, so that Ctrl-C does not lose its result.
        try:
            result = skate.get(self._running[ref][1])
        except Exception as error:
            # A task error of this type reports the death of some other actor, which ours called.
            if isinstance(error, ActorDiedError) and not isinstance(error, RayTaskError):
                del self._running[ref]
            else:
                self._release(ref)
            raise
        self._release(ref)
        return result

    def _release(self, ref: Any) -> None:
        actor, _ = self._running.pop(ref)
        self._employ(actor)

    def _employ(self, actor: Any) -> None:
        self._idle_actors.append(actor)
        if self._backlog:
            self.submit(*self._backlog.popleft())
