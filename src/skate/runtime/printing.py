"""Prints at the driver what its workers print."""

import contextlib
import functools
import math
import os
import sys
import threading
import time

from skate.runtime import screen
from skate.runtime.courier import Courier
from skate.runtime.folding import WINDOW_SECONDS, Folder
from skate.wire.messages import Output


class Printing:
    """All but `on_output` and `finish` run on the courier's thread."""

    def __init__(self, courier: Courier) -> None:
        self._courier = courier
        self._folds = os.environ.get("RAY_DEDUP_LOGS", "1").lower() not in ("0", "false")
        self._folders = {False: Folder(), True: Folder()}
        self._timer: threading.Timer | None = None

    def on_output(self, message: Output) -> None:
        self._courier.send(functools.partial(self._print, message))

    def finish(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._courier.finish(wait=True)
        self._print_repeats(math.inf)
        screen.finish_bars()

    def _print(self, message: Output) -> None:
        text = message.text
        if self._folds:
            text = self._folders[message.to_stderr].fold(text, time.monotonic())
        _relay(text, message.to_stderr)
        self._plan()

    def _print_repeats(self, now: float) -> None:
        for to_stderr, folder in self._folders.items():
            _relay(folder.expire(now), to_stderr)

    def _plan(self) -> None:
        if not self._timer and any(folder.owed for folder in self._folders.values()):
            self._timer = threading.Timer(WINDOW_SECONDS / 5, self._courier.send, [self._on_time])
            self._timer.daemon = True
            # An exiting interpreter starts no thread, and `finish` is about to run.
            with contextlib.suppress(RuntimeError):
                self._timer.start()

    def _on_time(self) -> None:
        self._timer = None
        self._print_repeats(time.monotonic())
        self._plan()


def _relay(text: str, to_stderr: bool) -> None:
    if text:
        screen.relay(sys.stderr if to_stderr else sys.stdout, text)
