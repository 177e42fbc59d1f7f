"""A `concurrent.futures.Executor` whose calls are tasks."""

import concurrent.futures
import functools
import inspect
import itertools
import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple, ParamSpec, TypeVar

import skate

P = ParamSpec("P")
T = TypeVar("T")

_FUNCTIONS_KEPT = 128


class _Call(NamedTuple):
    future: Future[Any]
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Executor(concurrent.futures.Executor):
    """Runs calls on the cluster, at most `max_workers` at once, with the given task options.

    With `max_workers`, a future can be cancelled until its turn comes. Without, every call goes to
    the cluster at once, and cancelling an unfinished future cancels its task.
    """

    def __init__(self, max_workers: int | None = None, **options: Any) -> None:
        if max_workers is not None and max_workers < 1:
            raise ValueError(f"max_workers is {max_workers}; use 1 or more, or None for no limit")
        if "num_returns" in options:
            raise ValueError("An Executor takes no num_returns, since a future has one result")
        self._max_workers = max_workers
        self._task_for = functools.lru_cache(_FUNCTIONS_KEPT)(skate.remote(**options))
        self._task_for(_apply)  # Checks the options.
        self._changed = threading.Condition()
        self._waiting: deque[_Call] = deque()
        self._started: set[Future[Any]] = set()
        self._closed = False

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        call = _Call(Future(), fn, args, kwargs)
        with self._changed:
            if self._closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            if len(self._started) >= (self._max_workers or math.inf):
                self._waiting.append(call)
                return call.future
            self._started.add(call.future)
        if not self._start(call):
            self._pass_turn(call.future)
        return call.future

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
    ) -> Iterator[T]:
        """Like the built-in `map`, with `chunksize` calls in each task."""
        if chunksize < 1:
            raise ValueError(f"chunksize is {chunksize}; use 1 or more")
        if chunksize == 1:
            return super().map(fn, *iterables, timeout=timeout)

        def run_chunk(chunk: list[tuple[Any, ...]]) -> list[T]:
            return [fn(*args) for args in chunk]

        rows = zip(*iterables, strict=False)
        chunks = iter(lambda: list(itertools.islice(rows, chunksize)), [])
        return (item for chunk in super().map(run_chunk, chunks, timeout=timeout) for item in chunk)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._changed:
            self._closed = True
            unfinished = [*(call.future for call in self._waiting), *self._started]
        if cancel_futures:
            for future in unfinished:
                future.cancel()
        if wait:
            with self._changed:
                self._changed.wait_for(lambda: not self._started)

    def _start(self, call: _Call) -> bool:
        """Make the call a task. Return False if its future is settled without one."""
        future = call.future
        if self._max_workers and not future.set_running_or_notify_cancel():
            return False
        try:
            ref = self._submit_task(call.function, call.args, call.kwargs)
            outcome = ref.future()
        except BaseException as error:
            outcome = Future()
            outcome.set_exception(error)
            if not isinstance(error, Exception):
                self._finish(future, outcome)
                raise
        if outcome.done():
            _copy_outcome(outcome, future)
            return False
        # Emptied at the end, so that a future that is kept does not keep its value in the store.
        refs = [ref]
        future.add_done_callback(lambda done: _cancel_task(done, refs))
        outcome.add_done_callback(functools.partial(self._finish, future))
        return True

    def _submit_task(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> skate.ObjectRef[Any]:
        while type(function) is functools.partial:
            args, kwargs = function.args + args, function.keywords | kwargs
            function = function.func
        # Only a plain function is published once. A method or other object carries state.
        if not inspect.isfunction(function) or inspect.isgeneratorfunction(function):
            function, args = _apply, (function, *args)
        task: Any = self._task_for(function)
        ref: skate.ObjectRef[Any] = task.remote(*args, **kwargs)
        return ref

    def _finish(self, future: Future[Any], outcome: Future[Any]) -> None:
        _copy_outcome(outcome, future)
        self._pass_turn(future)

    def _pass_turn(self, finished: Future[Any]) -> None:
        while True:
            with self._changed:
                self._started.remove(finished)
                if not self._waiting:
                    self._changed.notify_all()
                    return
                call = self._waiting.popleft()
                self._started.add(call.future)
            if self._start(call):
                return
            finished = call.future


def _apply(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    return function(*args, **kwargs)


def _copy_outcome(outcome: Future[Any], future: Future[Any]) -> None:
    if future.running() or future.set_running_or_notify_cancel():
        if (error := outcome.exception()) is not None:
            future.set_exception(error)
        else:
            future.set_result(outcome.result())


def _cancel_task(future: Future[Any], refs: list[skate.ObjectRef[Any]]) -> None:
    ref = refs.pop()
    if future.cancelled():
        skate.cancel(ref)
