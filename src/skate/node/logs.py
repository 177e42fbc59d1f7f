"""The node's files of what workers print, which rotate, and reading them and the daemons' own logs.

A worker has a file for each stream. A line `:task:N` in it says which task printed what follows.
"""

import contextlib
import os
from collections import OrderedDict, deque
from collections.abc import Mapping
from typing import BinaryIO, Final

from skate import system
from skate.wire.daemon import LOG_LIMIT
from skate.wire.state_messages import LogPart, Question

# The files that were written longest ago go once all have this size, or this number.
_TOTAL_LIMIT: Final = 512 << 20
_MOST_FILES: Final = 20_000
_TASK_MARK: Final = "\x1e:task:"


class Logs:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._sizes: OrderedDict[str, int] = OrderedDict()
        self._total = 0
        # For each file, how much was written before its rotation, and the task that wrote last.
        self._rotated: dict[str, int] = {}
        self._tasks: dict[str, int] = {}

    def write(self, name: str, by_task: Mapping[int, list[str]]) -> None:
        """A full disk costs the log these lines, and the driver still gets them."""
        with contextlib.suppress(OSError):
            if not self._sizes:
                os.makedirs(os.path.dirname(self._folder), 0o700, exist_ok=True)
                os.makedirs(self._folder, 0o700, exist_ok=True)
            if self._sizes.get(name, 0) > LOG_LIMIT:
                self._rotate(name)
            parts, last = [], self._tasks.get(name)
            for task, lines in by_task.items():
                parts += lines if task == last else [f"{_TASK_MARK}{task}\n", *lines]
                last = self._tasks[name] = task
            data = "".join(parts).encode()
            with open(self._path(name), "ab") as file:
                file.write(data)
            self._sizes[name] = self._sizes.pop(name, 0) + len(data)
            self._total += len(data)
            while self._total > _TOTAL_LIMIT or len(self._sizes) > _MOST_FILES:
                self._remove(next(iter(self._sizes)))

    def paths(self) -> dict[str, str]:
        """Return every log that may be read. A reader's name is only ever looked up here."""
        paths = {name: self._path(name) for name in self._sizes}
        if own := system.own_log():
            with contextlib.suppress(OSError):
                paths |= {f.name: f.path for f in os.scandir(os.path.dirname(own)) if f.is_file()}
        return paths

    def reading(self, question: Question) -> tuple[list[tuple[BinaryIO, int]], int, Question]:
        """Return the arguments of `read`, which may then run on another thread.

        They are a log's two files with their sizes now, and the position at which those end.
        """
        name, paths, files = question.text, self.paths(), list[tuple[BinaryIO, int]]()
        if name in paths:
            with contextlib.suppress(OSError):
                for each in (name, f"{name}.1") if name in self._rotated else (name,):
                    file = open(paths.get(each, ""), "rb")  # noqa: SIM115 - `read` closes it
                    files.insert(0, (file, os.fstat(file.fileno()).st_size))
        return files, self._rotated.get(name, 0) + (files[-1][1] if files else 0), question

    def _path(self, name: str) -> str:
        return os.path.join(self._folder, name)

    def _rotate(self, name: str) -> None:
        older = f"{name}.1"
        os.replace(self._path(name), self._path(older))
        self._total -= self._sizes.pop(older, 0)
        self._sizes[older] = self._sizes.pop(name)
        self._rotated[name] = self._rotated.get(name, 0) + self._sizes[older]
        del self._tasks[name]

    def _remove(self, name: str) -> None:
        self._total -= self._sizes.pop(name)
        self._rotated.pop(name, None)
        self._tasks.pop(name, None)
        os.unlink(self._path(name))


def read(files: list[tuple[BinaryIO, int]], end: int, question: Question) -> LogPart | None:
    """Read the end of a log, or what follows a position in all that was ever written to it."""
    if not files:
        return None
    position = question.position or 0
    # A position past the end is one in a file that has since been dropped.
    wanted, data = min(end - position if position <= end else end, 3 * LOG_LIMIT), b""
    for file, size in reversed(files):
        with file:
            count = min(wanted - len(data), size)
            data = os.pread(file.fileno(), count, size - count) + data
    within = question.within or not question.about
    unmarked, *parts = data.split(_TASK_MARK.encode())
    texts = [unmarked] * within
    for task, _, text in (part.partition(b"\n") for part in parts):
        if within := not question.about or task == b"%d" % question.about:
            texts.append(text)
    lines = b"".join(texts).splitlines(keepends=True)
    kept = lines if question.tail < 0 else deque(lines, question.tail)
    return LogPart(b"".join(kept).decode(errors="replace"), end, within)
