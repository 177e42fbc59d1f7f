"""Folds a line that several workers print at about the same time into one, with a count.

Only identical text is folded, so nothing that a line said is lost. What one process repeats by
itself is left alone: it may be a table's rule, or a loop's sign of life.
"""

import re
from collections import OrderedDict
from typing import Final

WINDOW_SECONDS: Final = 5.0
_MOST_REMEMBERED: Final = 10_000
# It never backtracks, since a line may be a megabyte long.
_LABELLED = re.compile(r"((?>\([^\n]*?pid=\d+\) ))(?=\s*+\S)([^\r\n\x1f]*+)\n")


class _Seen:
    __slots__ = ("first_label", "last_label", "repeats", "since")

    def __init__(self, label: str, now: float) -> None:
        self.first_label = self.last_label = label
        self.repeats = 0
        self.since = now


class Folder:
    def __init__(self) -> None:
        self.owed = 0
        self._seen: OrderedDict[str, _Seen] = OrderedDict()

    def fold(self, text: str, now: float) -> str:
        """Return what to print now."""
        shown = [self.expire(now)]
        for line in text.splitlines(keepends=True):
            if match := _LABELLED.fullmatch(line):
                label, said = match.groups()
                seen = self._seen.get(said) or self._seen.setdefault(said, _Seen(label, now))
                if label.rpartition("=")[2] != seen.first_label.rpartition("=")[2]:
                    seen.last_label = label
                    seen.repeats += 1
                    self.owed += 1
                    continue
            shown.append(line)
        return "".join(shown)

    def expire(self, now: float) -> str:
        """Return the lines that stand for repeats whose time is up."""
        lines = []
        while self._seen:
            said, seen = next(iter(self._seen.items()))
            if now - seen.since < WINDOW_SECONDS and len(self._seen) <= _MOST_REMEMBERED:
                break
            del self._seen[said]
            self.owed -= seen.repeats
            if seen.repeats:
                count = f" [repeated {seen.repeats}x across cluster]" * (seen.repeats > 1)
                lines.append(f"{seen.last_label}{said}{count}\n")
        return "".join(lines)
