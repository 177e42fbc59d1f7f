"""joblib's batches as tasks, at most `n_jobs` of them at a time.

A `Parallel` that returns a list waits for the tasks itself, which needs no thread and avoids the
10 ms naps that joblib takes while it waits for callbacks. One that returns a generator has to go on
while its reader is away, so a thread reports its results.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from multiprocessing import TimeoutError
from typing import Any

from joblib.parallel import FallbackToBackend, ParallelBackendBase

import skate
from skate.util.joblib.arguments import Columns, Packer, unpack
from skate.util.multiprocessing.callbacks import CallbackThread

# A batch this long makes a task's own cost about 1% of it.
_BATCH_SECONDS = 0.02
# The first calls may be unlike the rest, so batches grow in steps.
_BATCH_GROWTH = 8
# Workers wait while the caller gathers a batch, and larger ones save nothing more.
_LARGEST_BATCH = 1024


@skate.remote
def joblib_batch(calls: Any, columns: Columns, *large: object) -> tuple[list[Any], float]:
    calls.items = unpack(columns, large)
    start = time.perf_counter()
    return calls(), time.perf_counter() - start


class RayBackend(ParallelBackendBase):  # type: ignore[misc]
    """Holds the settings. Any number of `Parallel` objects may share one."""

    supports_return_generator = True
    supports_timeout = True

    def __init__(self, ray_remote_args: dict[str, Any] | None = None, **settings: Any) -> None:
        super().__init__(**settings)
        self.ray_remote_args = ray_remote_args or {}

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs is 0; use 1 or more, or -1 for all of the cluster's CPUs")
        if n_jobs is None or n_jobs > 0:
            return n_jobs or 1
        return max(int(skate.cluster_resources().get("CPU", 0)) + 1 + n_jobs, 1)

    def configure(self, n_jobs: int = 1, parallel: Any = None, **settings: Any) -> int:
        options = settings.get("ray_remote_args") or self.ray_remote_args
        raise FallbackToBackend(_Dispatcher(options, nesting_level=self.nesting_level))

    def get_nested_backend(self) -> Any:
        # A waiting task lends only its CPU, so calls that hold more keep their own on threads.
        if self.ray_remote_args or self.nesting_level:
            return super().get_nested_backend()
        return RayBackend(nesting_level=1), None


@dataclass(slots=True)
class _Batch:
    calls: Any
    callback: Callable[["_Batch"], None]
    results: list[Any] | None = None
    error: BaseException | None = None


class _Dispatcher(RayBackend):
    """The backend of one `Parallel`."""

    def configure(self, n_jobs: int = 1, parallel: Any = None, **settings: Any) -> int:
        self.supports_retrieve_callback = parallel.return_generator
        self._task = joblib_batch
        if self.ray_remote_args:
            self._task = joblib_batch.options(**self.ray_remote_args)
        self._thread = CallbackThread()
        self._lock = threading.RLock()
        self._queued: deque[_Batch] = deque()
        self._running: dict[Any, _Batch] = {}
        self._limit = self.effective_n_jobs(n_jobs)
        self.start_call()
        return self._limit

    def start_call(self) -> None:
        self._batch_size = 1
        self._packer = Packer()

    stop_call = start_call

    def compute_batch_size(self) -> int:
        return self._batch_size

    def submit(self, func: Any, callback: Callable[[_Batch], None]) -> _Batch:
        batch = _Batch(func, callback)
        self._queued.append(batch)
        self._launch()
        return batch

    def retrieve_result(self, out: _Batch, timeout: float | None = None) -> list[Any]:
        deadline = None if timeout is None else time.monotonic() + timeout
        while out.results is None:
            left = None if deadline is None else max(deadline - time.monotonic(), 0)
            ready, _ = skate.wait(list(self._running), timeout=left)
            if not ready:
                raise TimeoutError(f"A call of Parallel had not finished after {timeout} s")
            self._finish(ready[0], partial(skate.get, ready[0]))
        return out.results

    def retrieve_result_callback(self, out: _Batch) -> list[Any] | None:
        if out.error is not None:
            raise out.error
        return out.results

    def abort_everything(self, ensure_ready: bool = True) -> None:
        with self._lock:
            self._queued.clear()
            running, self._running = self._running, {}
        for ref in running:
            skate.cancel(ref)

    def _launch(self) -> None:
        while True:
            with self._lock:
                if not self._queued or len(self._running) >= self._limit:
                    return
                batch = self._queued.popleft()
                try:
                    columns, large = self._packer.pack(batch.calls.items)
                    batch.calls.items.clear()  # What is left sets up nested calls.
                    ref = self._task.remote(batch.calls, columns, *large)
                except Exception as error:
                    batch.error = error
                else:
                    self._running[ref] = batch
            if batch.error is not None:
                self._report(batch)
            elif self.supports_retrieve_callback:
                self._thread.when_ready(ref, partial(self._on_future, ref))

    def _on_future(self, ref: Any, future: Any) -> None:
        self._finish(ref, future.result)

    def _finish(self, ref: Any, read: Callable[[], tuple[list[Any], float]]) -> None:
        with self._lock:
            batch = self._running.pop(ref, None)
        if batch is None:  # Aborted.
            return
        try:
            batch.results, seconds = read()
        except Exception as error:
            batch.error = error
        else:
            fitting = int(len(batch.results) * _BATCH_SECONDS / max(seconds, 1e-9))
            self._batch_size = min(fitting, self._batch_size * _BATCH_GROWTH, _LARGEST_BATCH) or 1
            self._launch()
        self._report(batch)

    def _report(self, batch: _Batch) -> None:
        batch.calls = None
        if batch.error is not None and not self.supports_retrieve_callback:
            raise batch.error
        batch.callback(batch)
