"""Reads what a worker prints, logs it, and labels each line with who printed it."""

import os
from collections.abc import Callable
from typing import Final

from skate.node.logs import Logs
from skate.wire.messages import LABEL_MARK, Output

_READ_SIZE: Final = 64 * 1024
_LONGEST_LINE: Final = 1 << 20


class OutputPipe:
    def __init__(
        self, fd: int, to_stderr: bool, emit: Callable[[Output], None], logs: Logs
    ) -> None:
        os.set_blocking(fd, False)
        self.fd = fd
        self.pid = 0
        self._to_stderr = to_stderr
        self._emit = emit
        self._logs = logs
        self._label = ""
        self._task = 0
        self._partial = b""

    def read(self) -> bool | None:
        """Pass on the whole lines that have come. Return False at the end, None if nothing had."""
        try:
            data = os.read(self.fd, _READ_SIZE)
        except BlockingIOError:
            return None
        text = self._partial + data
        # A carriage return ends a line too, or a progress bar would show nothing until its end.
        whole = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        if len(text) - whole > _LONGEST_LINE:
            whole = len(text)
        self._partial = text[whole:]
        self._pass_on(text[:whole])
        return bool(data)

    def close(self) -> None:
        # Bounded, since a child of the worker that has left its process group may write on.
        for _ in range(_LONGEST_LINE // _READ_SIZE):
            if not self.read():
                break
        self._pass_on(self._partial)
        os.close(self.fd)

    def _pass_on(self, data: bytes) -> None:
        lines = []
        by_task: dict[int, list[str]] = {}
        for raw in data.splitlines(keepends=True):
            line, marked, label = raw.partition(LABEL_MARK)
            if line and line != b"\r":
                end = "" if line.endswith((b"\n", b"\r")) else "\n"
                text = line.decode(errors="replace") + end
                lines.append(f"({self._label}pid={self.pid}) {text}")
                if self._task in by_task and self._task != next(reversed(by_task)):
                    # The calls of a concurrent actor take turns, and the log keeps their order.
                    self._log(by_task)
                    by_task = {}
                by_task.setdefault(self._task, []).append(text)
            if marked:
                task, _, name = label.decode(errors="replace").partition(" ")
                self._task = int(task) if task.isdecimal() and len(task) <= 20 else 0
                self._label = (name.strip() + " ").lstrip()
        if lines:
            self._log(by_task)
            self._emit(Output("".join(lines), self._to_stderr))

    def _log(self, by_task: dict[int, list[str]]) -> None:
        self._logs.write(f"worker-{self.pid}.{'err' if self._to_stderr else 'out'}", by_task)
