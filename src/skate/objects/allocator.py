"""Hands out ranges of the shared memory."""

import bisect
import mmap


class Allocator:
    """First fit from the lowest address, because pages used before are many times faster."""

    def __init__(self, capacity: int) -> None:
        self.capacity = self.free_bytes = capacity - capacity % mmap.PAGESIZE
        # Free ranges as (offset, size), sorted, and never adjacent.
        self.holes = [(0, self.capacity)]

    @staticmethod
    def rounded(size: int) -> int:
        return size + -size % mmap.PAGESIZE

    def take(self, size: int) -> int | None:
        size = self.rounded(size)
        for index, (offset, room) in enumerate(self.holes):
            if room >= size:
                self.holes[index : index + 1] = [(offset + size, room - size)] * (room > size)
                self.free_bytes -= size
                return offset
        return None

    def give_back(self, offset: int, size: int) -> None:
        size = self.rounded(size)
        self.free_bytes += size
        first = last = bisect.bisect(self.holes, (offset, 0))
        end = offset + size
        if last < len(self.holes) and self.holes[last][0] == end:
            end += self.holes[last][1]
            last += 1
        if first and sum(self.holes[first - 1]) == offset:
            first -= 1
            offset = self.holes[first][0]
        self.holes[first:last] = [(offset, end - offset)]
