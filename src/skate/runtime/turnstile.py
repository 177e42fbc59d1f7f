"""Bounds how many shapes of task one process offers its node at a time.

Each shape takes a line, with its descriptors, and the node weighs every waiting line whenever a
worker comes free. A program that sizes each task's `memory` to its input has as many shapes as
tasks, so further lines wait here, unopened, until workers have taken from those before them.
"""

import itertools
import time
from typing import TYPE_CHECKING, Final

if TYPE_CHECKING:
    from skate.runtime.core import Core
    from skate.runtime.task_lines import TaskLine

MOST_OFFERED: Final = 96
# Those offered may be unable to run, or be waiting for a later task. They then go to the back.
_STANDSTILL_SECONDS: Final = 1.0
_SHORTEST_PAUSE: Final = 0.001
_LONGEST_PAUSE: Final = 0.02


class Turnstile:
    def __init__(self, core: "Core") -> None:
        # In the order of arrival.
        self.waiting: dict[TaskLine, None] = {}
        self._core = core
        self._passing: TaskLine | None = None
        self._moved_at = self._due = 0.0

    def lets_through(self, line: "TaskLine") -> bool:
        """Say whether a line may open now. If not, it is opened in its turn."""
        if line is self._passing:
            return True
        if not self.waiting:
            if len(self._core.caller.open_task_lines) < MOST_OFFERED:
                return True
            self._moved_at = time.monotonic()
            self._core.pump.replan()
        self.waiting[line] = None
        return False

    def turn(self) -> float:
        """Open as many lines as there is room for, and return when to look again."""
        now = time.monotonic()
        if now < self._due:
            return self._due
        offered = [line for line in self._core.caller.open_task_lines.values() if line.is_untaken()]
        room = MOST_OFFERED - len(offered)
        if room <= 0 and now - self._moved_at > _STANDSTILL_SECONDS:
            self.waiting |= {line: None for line in offered if line.close_if_unserved()}
            room = MOST_OFFERED
        for line in list(itertools.islice(self.waiting, max(room, 0))):
            del self.waiting[line]
            self._passing, self._moved_at = line, now
            line.offer()
        self._passing = None
        self._due = now + min(_SHORTEST_PAUSE + (now - self._moved_at) / 8, _LONGEST_PAUSE)
        return self._due
