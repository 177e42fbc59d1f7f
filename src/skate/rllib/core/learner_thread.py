"""A thread that learns from a bounded queue of batches, and hands its failure to the caller."""

import atexit
import contextlib
import queue
import threading
from collections.abc import Callable

from skate.rllib.batch import Batch


class LearnerThread:
    """It runs from the first batch until `finish`, so an algorithm at rest has no thread."""

    def __init__(self, learn: Callable[[Batch], None], queue_size: int) -> None:
        self._learn = learn
        self._queue: queue.Queue[Batch | None] = queue.Queue(queue_size)
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    def submit(self, batch: Batch) -> None:
        """Waits while the queue is full, which holds the runners back and so bounds their lag."""
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="learner", daemon=True)
            self._thread.start()
            # Python aborts if it ends while a thread is inside PyTorch.
            atexit.register(self.abandon)
        self._queue.put(batch)
        if self._error:
            self.finish()

    def finish(self) -> None:
        """Wait until every batch is learned, and raise what the thread has raised."""
        if thread := self._thread:
            self._queue.join()
            self._thread = None
            self._queue.put(None)
            thread.join()
            atexit.unregister(self.abandon)
        error, self._error = self._error, None
        if error:
            raise error

    def abandon(self) -> None:
        """Wait only for the batch in hand. The rest, and any error, were of an interrupted call."""
        self._error = InterruptedError()
        with contextlib.suppress(Exception):
            self.finish()

    def _run(self) -> None:
        # It goes on taking batches after a failure, or `submit` could wait for ever.
        while (batch := self._queue.get()) is not None:
            try:
                if not self._error:
                    self._learn(batch)
            except BaseException as error:
                self._error = error
            finally:
                self._queue.task_done()
        self._queue.task_done()
