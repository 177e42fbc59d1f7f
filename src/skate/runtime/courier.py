"""A thread for work that must not run under the runtime's lock: printing, and users' callbacks."""

import contextlib
import threading
import traceback
from collections.abc import Callable
from queue import SimpleQueue


class Courier:
    def __init__(self, name: str) -> None:
        self._name = name
        self._errands: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._unstarted = [True]
        self._thread: threading.Thread | None = None

    def send(self, errand: Callable[[], object]) -> None:
        self._errands.put(errand)
        # An exiting interpreter starts no thread; `finish` then runs what is left.
        with contextlib.suppress(IndexError, RuntimeError):
            self._unstarted.pop()
            thread = threading.Thread(target=self._run, name=self._name, daemon=True)
            thread.start()
            self._thread = thread

    def finish(self, wait: bool) -> None:
        """End the thread after the errands sent so far."""
        self._unstarted.clear()
        self._errands.put(None)
        if self._thread is None:
            self._run()
        elif wait and self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self) -> None:
        while errand := self._errands.get():
            try:
                errand()
            except Exception:
                traceback.print_exc()
            del errand
