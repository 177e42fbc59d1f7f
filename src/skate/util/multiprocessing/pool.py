"""The interface of `multiprocessing.Pool`, as Ray adapts it."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sized
from itertools import islice
from multiprocessing import TimeoutError
from typing import Any, Self, TypeVar

import skate
from skate.util.multiprocessing.actor import PoolTaskError
from skate.util.multiprocessing.callbacks import CallbackThread
from skate.util.multiprocessing.processes import Processes
from skate.util.multiprocessing.results import (
    AsyncResult,
    AsyncResultWithCallbacks,
    Callback,
    IMapIterator,
)
from skate.util.multiprocessing.shares import CALLS_PER_PROCESS, Share, deal, take

__all__ = ["AsyncResult", "IMapIterator", "Pool", "PoolTaskError", "TimeoutError"]

T = TypeVar("T")
R = TypeVar("R")


class Pool:
    """A pool of `processes` actors, by default one for each CPU. It calls `init` if need be.

    Each actor first runs `initializer(*initargs)`, and is replaced after `maxtasksperchild` chunks.
    `ray_address` is passed to `init`, and `ray_remote_args` are options for the actors.
    """

    def __init__(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] | None = None,
        maxtasksperchild: int | None = None,
        context: object = None,
        ray_address: str | None = None,
        ray_remote_args: dict[str, Any] | None = None,
    ) -> None:
        if context:
            warnings.warn("Pool ignores 'context': its processes are actors", stacklevel=2)
        self._processes = Processes(
            _connect(processes, ray_address),
            initializer,
            initargs or (),
            maxtasksperchild,
            ray_remote_args or {},
        )
        self._callbacks = CallbackThread()

    def apply(
        self,
        func: Callable[..., R],
        args: Iterable[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> R:
        """Return `func(*args, **kwargs)`, computed in one of the processes."""
        result: R = self.apply_async(func, args, kwargs).get()
        return result

    def apply_async(
        self,
        func: Callable[..., Any],
        args: Iterable[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        callback: Callback | None = None,
        error_callback: Callback | None = None,
    ) -> AsyncResult:
        """Start `apply`. `callback` gets its result, or else `error_callback` its failure."""
        self._check_running()
        [seat] = self._processes.next_seats(1)
        call = self._processes.call(seat, "apply", func, () if args is None else args, kwargs or {})
        return self._result([call], None, callback, error_callback)

    def map(
        self, func: Callable[[T], R], iterable: Iterable[T], chunksize: int | None = None
    ) -> list[R]:
        """Return `func(item)` for each item. The processes take turns, `chunksize` items each."""
        results: list[R] = self.map_async(func, iterable, chunksize).get()
        return results

    def map_async(
        self,
        func: Callable[[T], Any],
        iterable: Iterable[T],
        chunksize: int | None = None,
        callback: Callback | None = None,
        error_callback: Callback | None = None,
    ) -> AsyncResult:
        """Start `map`. `callback` gets all results, or else `error_callback` the first failure."""
        return self._map(func, iterable, chunksize, callback, error_callback, star=False)

    def starmap(
        self,
        func: Callable[..., R],
        iterable: Iterable[Iterable[Any]],
        chunksize: int | None = None,
    ) -> list[R]:
        """Like `map`, with `func(*item)`."""
        results: list[R] = self.starmap_async(func, iterable, chunksize=chunksize).get()
        return results

    def starmap_async(
        self,
        func: Callable[..., Any],
        iterable: Iterable[Iterable[Any]],
        callback: Callback | None = None,
        error_callback: Callback | None = None,
        *,
        chunksize: int | None = None,
    ) -> AsyncResult:
        """Like `map_async`, with `func(*item)`."""
        return self._map(func, iterable, chunksize, callback, error_callback, star=True)

    def imap(
        self, func: Callable[[T], Any], iterable: Iterable[T], chunksize: int | None = 1
    ) -> IMapIterator:
        """Like `map`, but lazy: the input is read as the results are."""
        return self._imap(func, iterable, chunksize, ordered=True)

    def imap_unordered(
        self, func: Callable[[T], Any], iterable: Iterable[T], chunksize: int | None = 1
    ) -> IMapIterator:
        """Like `imap`, but give each result as soon as it is ready."""
        return self._imap(func, iterable, chunksize, ordered=False)

    def close(self) -> None:
        """Take no more work, and let the processes exit when they have finished theirs."""
        self._processes.close()

    def terminate(self) -> None:
        """Take no more work, and kill the processes."""
        self._processes.terminate()

    def join(self) -> None:
        """After `close` or `terminate`, wait for the remaining work and its callbacks."""
        if not self._processes.closed:
            raise ValueError("Pool is still running")
        self._processes.join()
        self._callbacks.join()

    def __enter__(self) -> Self:
        self._check_running()
        return self

    def __exit__(self, *exception: object) -> None:
        self.terminate()

    def _check_running(self) -> None:
        if self._processes.closed:
            raise ValueError("Pool not running")

    def _map(
        self,
        func: object,
        iterable: Iterable[Any],
        chunksize: int | None,
        callback: Callback | None,
        error_callback: Callback | None,
        star: bool,
    ) -> AsyncResult:
        self._check_running()
        processes = self._processes
        items: Any = iterable if type(iterable) in (list, range, tuple) else list(iterable)
        # A quota counts chunks, and an error's callback must not wait for later ones.
        together = not processes.max_calls and error_callback is None
        shares = deal(items, self._chunksize(items, chunksize), processes.count, together)
        function = skate.put(func) if together else [skate.put(func)]
        calls = [
            processes.call(seat, "map", function, take(items, share), star)
            for seat, share in zip(processes.next_seats(len(shares)), shares, strict=True)
        ]
        return self._result(calls, shares, callback, error_callback)

    def _imap(
        self, func: object, iterable: Iterable[Any], chunksize: int | None, ordered: bool
    ) -> IMapIterator:
        self._check_running()
        items, size = iter(iterable), self._chunksize(iterable, chunksize)
        chunks = iter(lambda: list(islice(items, size)), [])
        return IMapIterator(self._processes, skate.put(func), chunks, ordered)

    def _chunksize(self, iterable: Iterable[Any], given: int | None) -> int:
        if given is None:
            length = len(iterable) if isinstance(iterable, Sized) else 0
            return -(-length // (self._processes.count * CALLS_PER_PROCESS)) or 1
        if given < 1:
            raise ValueError(f"chunksize is {given}; use 1 or more")
        return given

    def _result(
        self,
        calls: list[Any],
        shares: list[Share] | None,
        callback: Callback | None,
        error_callback: Callback | None,
    ) -> AsyncResult:
        if callback is None and error_callback is None:
            return AsyncResult(calls, shares)
        return AsyncResultWithCallbacks(calls, shares, callback, error_callback, self._callbacks)


def _connect(processes: int | None, address: str | None) -> int:
    """Start or join a cluster unless that has been done, and return the size of the pool."""
    if processes is not None and processes < 1:
        raise ValueError(f"processes is {processes}; use 1 or more")
    if not skate.is_initialized():
        is_new = (address or os.environ.get("RAY_ADDRESS") or "local") == "local"
        skate.init(address, num_cpus=processes if is_new else None)
    cpus = int(skate.cluster_resources().get("CPU", 0))
    size = processes or max(cpus, 1)
    if size > cpus:
        raise ValueError(f"A pool of {size} processes needs as many CPUs; the cluster has {cpus}")
    return size
