"""The board: shared memory in which each worker shows its node what it has taken on.

A task worker receives each packet straight into its slot, so there is no instant at which it holds
a task that the node cannot learn of after a kill. An actor uses its slot as an array of marks, one
for each line: the highest ticket that it has started from that line.
"""

import mmap
from typing import Final

from skate import system
from skate.wire.packets import PACKET_LIMIT, ticket_of

_SLOT_SIZE: Final = PACKET_LIMIT
_SLOTS: Final = 1 << 16
_MARK_SIZE: Final = 8
MARKS: Final = _SLOT_SIZE // _MARK_SIZE


def map_slot(board_fd: int, slot: int) -> memoryview:
    """Return a worker's own slot. It clears the first byte when it has finished a task."""
    view = memoryview(mmap.mmap(board_fd, _SLOT_SIZE, offset=slot * _SLOT_SIZE))
    # A kill can cut a receive short at a page fault, so the page with the ticket must be present.
    view[0] = 0
    return view


class Board:
    """The node's view of all slots."""

    def __init__(self) -> None:
        self.fd = system.shared_memory("skate-board", _SLOT_SIZE * _SLOTS)
        self._mapping = mmap.mmap(self.fd, 0)
        self._marks = memoryview(self._mapping).cast("Q")
        self._free: list[int] = []
        self._used = 0

    def take_slot(self) -> int:
        if self._free:
            return self._free.pop()
        self._used += 1
        return self._used - 1

    def free_slot(self, slot: int) -> None:
        system.give_pages_back(self._mapping, slot * _SLOT_SIZE, _SLOT_SIZE)
        self._free.append(slot)

    def is_busy(self, slot: int) -> bool:
        return self._mapping[slot * _SLOT_SIZE] != 0

    def last_ticket(self, slot: int) -> int:
        return ticket_of(self._mapping[slot * _SLOT_SIZE : slot * _SLOT_SIZE + 10])

    def mark(self, slot: int, index: int) -> int:
        return self._marks[slot * MARKS + index]

    def clear_mark(self, slot: int, index: int) -> None:
        self._marks[slot * MARKS + index] = 0
