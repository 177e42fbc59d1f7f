"""How the items of a `map` are dealt to the processes, and its results put back in order.

The processes take turns at chunks. Since it is known from the start who gets which, several small
chunks of one process can travel in one call.
"""

import sys
from collections.abc import Sequence
from typing import Any

CALLS_PER_PROCESS = 4  # The standard library's choice of chunks.
# Beyond this, several calls pay off: a process works on one while the next is being pickled.
_BYTES_PER_CALL = 128 * 1024

# The chunks that travel in one call.
Share = list[slice]


def deal(items: Sequence[Any], chunksize: int, processes: int, together: bool) -> list[Share]:
    """Return the calls, for the processes to take in turn."""
    chunks = [slice(start, start + chunksize) for start in range(0, len(items), chunksize)]
    per_round = processes
    if together and items:
        bytes_each = sys.getsizeof(items[0]) * len(items) // processes
        rounds = min(bytes_each // _BYTES_PER_CALL + 1, CALLS_PER_PROCESS)
        per_round *= -(-len(chunks) // (processes * rounds))
    return [
        chunks[first : start + per_round : processes]
        for start in range(0, len(chunks), per_round)
        for first in range(start, min(start + processes, len(chunks)))
    ]


def take(items: Sequence[Any], share: Share) -> Sequence[Any]:
    if len(share) == 1:
        return items[share[0]]
    taken: list[Any] = []
    for chunk in share:
        taken += items[chunk]
    return taken


def gather(shares: list[Share], results: list[list[Any]]) -> list[Any]:
    pieces = {}
    for share, values in zip(shares, results, strict=True):
        if len(share) == 1:
            pieces[share[0].start] = values
            continue
        size = share[0].stop - share[0].start
        for number, chunk in enumerate(share):
            pieces[chunk.start] = values[number * size : (number + 1) * size]
    gathered = []
    for start in sorted(pieces):
        gathered += pieces[start]
    return gathered
