"""Progress bars: counting, and the text of a bar. `runtime.screen` draws them."""

import os
import time
from typing import Self

from skate.runtime import current, screen

_WIDTH = 20
_REFRESH_SECONDS = 0.1
_DELAY_SECONDS = 1.0


class Bar:
    """A bar at the driver, whichever process counts."""

    def __init__(
        self, total: float | None, desc: str = "", unit: str = "it", interval: float | None = None
    ) -> None:
        self.n: float = 0
        self.total = total
        self.desc = desc
        self.unit = unit
        self._interval = _REFRESH_SECONDS if interval is None else interval
        self._key = os.urandom(8).hex()
        self._start = self._due = time.monotonic()
        self._closed = False

    def update(self, n: float = 1) -> None:
        self.n += n
        if time.monotonic() >= self._due:
            self.refresh()

    def refresh(self) -> None:
        if not self._closed:
            self._due = time.monotonic() + self._interval
            self._show(done=False)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._show(done=True)

    def _show(self, done: bool) -> None:
        (screen.send_bar if current.executor else screen.show_bar)(self._key, str(self), done)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __str__(self) -> str:
        seconds = time.monotonic() - self._start
        count = f"{self.n:.12g}"
        if self.total:
            share = min(max(self.n / self.total, 0), 1)
            count = f"{share:4.0%} |{'#' * int(share * _WIDTH):{_WIDTH}}| {count}/{self.total:.12g}"
        title = " ".join(self.desc.split()) + ": " if self.desc else ""
        rate = self.n / seconds if seconds else 0
        return f"{title}{count} [{seconds:.0f} s, {rate:.1f} {self.unit}/s]"


class TerminalBar(Bar):
    """A bar that nobody asked for: it shows on a terminal only, late, and leaves no trace."""

    def __init__(self, total: int | None, enabled: bool) -> None:
        super().__init__(total, unit="results")
        self._due += _DELAY_SECONDS
        self._closed = not (enabled and screen.is_terminal())

    def _show(self, done: bool) -> None:
        screen.show_bar(self._key, "" if done else str(self), done)
