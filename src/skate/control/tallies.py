"""How many tasks of each function are in each state, including those whose rows are gone."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Final

from skate.wire.records import QUEUED, TASK_STATES, kind_of

# Past this many names, those that have gone unchanged the longest are forgotten.
_MOST_NAMES: Final = 10_000

Key = tuple[int, str, str]


def _key(encoded_kind: bytes) -> Key:
    kind = kind_of(encoded_kind)
    return kind.job, kind.type, kind.name


class Tallies:
    def __init__(self) -> None:
        self._counts: OrderedDict[Key, list[int]] = OrderedDict()
        # The waiting tasks that each owner has yet to report one by one.
        self._unreported: dict[int, Mapping[bytes, int]] = {}

    def add(self, kind: bytes, state: int, count: int) -> None:
        key = _key(kind)
        counts = self._counts.get(key) or self._counts.setdefault(key, [0] * len(TASK_STATES))
        counts[state] = max(counts[state] + count, 0)
        self._counts.move_to_end(key)
        if len(self._counts) > _MOST_NAMES:
            self._counts.popitem(last=False)

    def set_unreported(self, owner: int, counts: Mapping[bytes, int]) -> None:
        self._unreported[owner] = counts
        if not counts:
            del self._unreported[owner]

    def owners_of(self, job: int) -> list[int]:
        """Return those of a job's processes that have tasks yet to report."""
        waiting = self._unreported.items()
        return [owner for owner, counts in waiting if kind_of(next(iter(counts))).job == job]

    def owner_gone(self, owner: int, state: int) -> None:
        for kind, count in self._unreported.pop(owner, {}).items():
            self.add(kind, state, count)

    def snapshot(self) -> list[tuple[int, str, str, list[int]]]:
        totals = {key: list(counts) for key, counts in self._counts.items()}
        for counts in self._unreported.values():
            for kind, count in counts.items():
                totals.setdefault(_key(kind), [0] * len(TASK_STATES))[QUEUED] += count
        return [(*key, counts) for key, counts in totals.items() if any(counts) and key[2]]
