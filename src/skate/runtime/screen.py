"""The driver's output: lines of text, with the live progress bars of any process below them.

The cursor rests at the start of the first bar. Erasing is then one escape code, and text that
others write can cover a bar but is never erased with it.
"""

import atexit
import builtins
import contextlib
import io
import os
import sys
import threading
import time
from typing import Any, Final, TextIO

# Separates the fields of a line in which a worker reports a bar: label, key, state and text.
_MARK: Final = "\x1f\x1e\x1f"
_ERASE_BELOW: Final = "\x1b[J"
_PLAIN_LINE_SECONDS: Final = 5.0

_plain_print = builtins.print


class _Screen:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.bars: dict[str, str] = {}
        self.last_lines: dict[str, float] = {}
        self.drawn = False
        # Bars stay away while a line is unfinished, since they would overwrite it.
        self.mid_line = False

    def write(self, stream: TextIO, text: str) -> None:
        with self.lock:
            if self.drawn:
                _put(sys.stderr, _ERASE_BELOW)
                self.drawn = False
            if text:
                _put(stream, text)
                if self.bars and is_terminal(stream):
                    self.mid_line = not text.endswith("\n")
            if self.bars and not self.mid_line:
                self._draw()

    def _draw(self) -> None:
        columns = rows = 0
        with contextlib.suppress(OSError, ValueError):
            columns, rows = os.get_terminal_size(sys.stderr.fileno())
        # A bar that wrapped, or scrolled off the top, could not be erased.
        lines = [bar[: (columns or 80) - 1] for bar in self.bars.values()]
        del lines[: -max((rows or 24) - 1, 1)]
        _put(sys.stderr, "\n".join(lines) + f"\n\x1b[{len(lines)}A")
        self.drawn = True


def is_terminal(stream: TextIO | None = None) -> bool:
    try:
        return (stream or sys.stderr).isatty() and os.environ.get("TERM") != "dumb"
    except (AttributeError, ValueError):
        return False


def relay(stream: TextIO, text: str) -> None:
    """Print what workers have printed, and draw the bars that they report in it."""
    if _MARK not in text:
        _screen.write(stream, text)
        return
    for line in io.StringIO(text, newline=""):
        match line.split(_MARK):
            case [label, key, state, bar]:
                show_bar(key, label + bar.rstrip(), state == "done")
            case _:
                _screen.write(stream, line)


def send_bar(key: str, text: str, done: bool) -> None:
    """Have the driver show a worker's bar. It travels with the worker's output."""
    _put(sys.stderr, _MARK.join(("", key, "done" if done else "live", text)) + "\n")


def show_bar(key: str, text: str, done: bool) -> None:
    """Add or change a bar. One that is done becomes an ordinary line, unless it has no text."""
    screen, now = _screen, time.monotonic()
    with screen.lock:
        line = text + "\n" if text else ""
        if done:
            screen.bars.pop(key, None)
            screen.last_lines.pop(key, None)
        elif is_terminal():
            screen.bars[key], line = text, ""
        elif now - screen.last_lines.setdefault(key, now) >= _PLAIN_LINE_SECONDS:
            screen.last_lines[key] = now
        else:
            return
        screen.write(sys.stderr, line)
        # Only while there are bars, and not over another library's replacement.
        if builtins.print in (_plain_print, safe_print):
            builtins.print = safe_print if screen.bars else _plain_print
        screen.mid_line &= bool(screen.bars)


def safe_print(*values: object, file: Any = None, flush: bool = False, **layout: Any) -> None:
    """`print`, above the bars."""
    if file not in (None, sys.stdout, sys.stderr):
        _plain_print(*values, file=file, flush=flush, **layout)
        return
    text = io.StringIO()
    _plain_print(*values, file=text, **layout)
    _screen.write(file or sys.stdout, text.getvalue())


@atexit.register
def finish_bars() -> None:
    """Turn the bars that were never closed, such as those of killed workers, into lines."""
    for key, text in list(_screen.bars.items()):
        show_bar(key, text, done=True)


def _put(stream: TextIO, text: str) -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):  # Nobody is listening.
        encoding = getattr(stream, "encoding", None) or "utf-8"
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()


def _reset() -> None:
    global _screen
    _screen = _Screen()


_screen = _Screen()
# Another thread may hold the lock at a fork.
os.register_at_fork(after_in_child=_reset)
