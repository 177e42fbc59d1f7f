"""The thread on which a `Pool` runs its user's callbacks."""

import threading
import traceback
import weakref
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any

_Jobs = SimpleQueue[Callable[[], None] | None]


class CallbackThread:
    """A callback may block, so it must not run on the thread that completes futures."""

    def __init__(self) -> None:
        self._jobs: _Jobs = SimpleQueue()
        self._changed = threading.Condition()
        self._unfinished = 0
        self._thread: threading.Thread | None = None

    def when_ready(self, ref: Any, callback: Callable[[Any], None]) -> None:
        """Call `callback(future)` once the reference is ready."""
        future = ref.future()
        with self._changed:
            self._unfinished += 1
            if self._thread is None:
                self._thread = threading.Thread(
                    target=_serve, args=(self._jobs,), name="skate-pool-callbacks", daemon=True
                )
                self._thread.start()
                weakref.finalize(self, self._jobs.put, None)
        future.add_done_callback(lambda done: self._jobs.put(partial(self._run, callback, done)))

    def join(self) -> None:
        """Wait until every callback has run."""
        if threading.current_thread() is not self._thread:
            with self._changed:
                self._changed.wait_for(lambda: not self._unfinished)

    def _run(self, callback: Callable[[Any], None], future: Any) -> None:
        try:
            callback(future)
        except BaseException:  # Even SystemExit: other results depend on this thread.
            traceback.print_exc()
        with self._changed:
            self._unfinished -= 1
            self._changed.notify_all()


def _serve(jobs: _Jobs) -> None:
    while job := jobs.get():
        job()
        del job  # It would keep alive the object whose end stops this thread.
