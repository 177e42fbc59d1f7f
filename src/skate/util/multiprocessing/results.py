"""What the calls of a `Pool` return. Only a result with a callback needs a thread."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing import TimeoutError
from typing import Any, Self

import skate
from skate.exceptions import RayError
from skate.util.multiprocessing.actor import Outcome, PoolTaskError, first_failure
from skate.util.multiprocessing.callbacks import CallbackThread
from skate.util.multiprocessing.processes import Processes
from skate.util.multiprocessing.shares import Share, gather

Callback = Callable[[Any], object]


class AsyncResult:
    """The result of `apply_async`, `map_async` or `starmap_async`."""

    def __init__(self, chunks: list[Any], shares: list[Share] | None) -> None:
        """`shares` says which items each reference is for, and is None for a single call."""
        self._chunks = chunks
        self._shares = shares
        self._outcomes: list[Outcome] | None = None

    def wait(self, timeout: float | None = None) -> None:
        """Wait until the result is ready, or for `timeout` seconds."""
        self._finishes_within(timeout)

    def ready(self) -> bool:
        return self._finishes_within(0)

    def successful(self) -> bool:
        if not self.ready():
            raise ValueError(f"{self!r} not ready")
        return self._first_failure() is None

    def get(self, timeout: float | None = None) -> Any:
        """Return the result, or raise the error of the first call that failed."""
        if not self._finishes_within(timeout):
            raise TimeoutError(f"The pool's result was not ready after {timeout} s")
        failure = self._first_failure()
        if isinstance(failure, PoolTaskError):
            raise failure.underlying from failure
        if failure is not None:
            raise failure
        return self._value()

    def _finishes_within(self, timeout: float | None) -> bool:
        if self._outcomes is None:
            if timeout is not None and self._chunks:
                count = len(self._chunks)
                if skate.wait(self._chunks, num_returns=count, timeout=max(timeout, 0))[1]:
                    return False
            self._outcomes = [_outcome_of(chunk) for chunk in self._chunks]
        return True

    def _first_failure(self) -> Exception | None:
        failed = any(error is not None for _, error in self._outcomes or ())
        return first_failure(self._values()) if failed else None

    def _values(self) -> list[Any]:
        results = [values for values, _ in self._outcomes or ()]
        return results[0] if self._shares is None else gather(self._shares, results)

    def _value(self) -> Any:
        return self._values()[0] if self._shares is None else self._values()


class AsyncResultWithCallbacks(AsyncResult):
    """Counts as ready only after its callback has run, as in the standard library."""

    def __init__(
        self,
        chunks: list[Any],
        shares: list[Share] | None,
        callback: Callback | None,
        error_callback: Callback | None,
        thread: CallbackThread,
    ) -> None:
        super().__init__(chunks, shares)
        self._callback = callback
        self._error_callback = error_callback
        self._arrived: dict[int, Outcome] = {}
        self._failed = False
        self._finished = threading.Event()
        if not chunks:
            self._finish()
        for index, chunk in enumerate(chunks):
            thread.when_ready(chunk, partial(self._receive, index))

    def _finishes_within(self, timeout: float | None) -> bool:
        return self._finished.wait(timeout)

    def _receive(self, index: int, future: Any) -> None:
        error = future.exception()
        _, failure = self._arrived[index] = future.result() if error is None else ([error], error)
        try:
            if failure is not None and not self._failed:
                self._failed = True
                if self._error_callback is not None:
                    self._error_callback(failure)
        finally:
            if len(self._arrived) == len(self._chunks):
                self._finish()

    def _finish(self) -> None:
        self._outcomes = [self._arrived[index] for index in range(len(self._chunks))]
        try:
            if self._callback is not None and not self._failed:
                self._callback(self._value())
        finally:
            self._finished.set()


class IMapIterator:
    """The results of `imap` or `imap_unordered`.

    Each process has one chunk at a time, and the input is read only as the results are. As on Ray,
    a call that raised gives a `PoolTaskError` as its result.
    """

    def __init__(
        self, processes: Processes, function: Any, chunks: Iterator[list[Any]], ordered: bool
    ) -> None:
        self._processes = processes
        self._function = function
        self._chunks = enumerate(chunks)
        self._ordered = ordered
        self._running: dict[Any, tuple[int, int, int]] = {}  # Reference -> index, seat and size.
        self._early: dict[int, list[Any]] = {}  # Finished chunks that wait for an earlier one.
        self._next_index = 0
        self._values: deque[Any] = deque()
        for seat in processes.next_seats(processes.count):
            self._feed(seat)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self._values.popleft() if self._values else self.next()

    def next(self, timeout: float | None = None) -> Any:
        """Return the next result. After a `TimeoutError`, it can be asked for again."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while not self._values:
            if not self._running:
                raise StopIteration
            left = None if deadline is None else max(deadline - time.monotonic(), 0)
            ready, _ = skate.wait(list(self._running), timeout=left)
            if not ready:
                raise TimeoutError(f"The pool's next result was not ready after {timeout} s")
            self._receive(ready[0])
        return self._values.popleft()

    def _receive(self, ref: Any) -> None:
        values, _ = _outcome_of(ref)
        index, seat, size = self._running.pop(ref)
        if len(values) < size:  # The process died, which is the result of each call in the chunk.
            values *= size
        self._early[index if self._ordered else self._next_index] = values
        while self._next_index in self._early:
            self._values.extend(self._early.pop(self._next_index))
            self._next_index += 1
        self._feed(seat)
        if self._processes.closed and not self._running:
            self._processes.close()  # Reading on after `close` started new actors.

    def _feed(self, seat: int) -> None:
        for index, chunk in self._chunks:
            ref = self._processes.call(seat, "map", [self._function], chunk, False)
            self._running[ref] = (index, seat, len(chunk))
            return


def _outcome_of(chunk: Any) -> Outcome:
    try:
        outcome: Outcome = skate.get(chunk)
    except RayError as error:
        return [error], error
    return outcome
