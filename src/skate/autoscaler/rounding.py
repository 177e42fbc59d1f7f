"""Makes few shapes of many, where a program gives each task its own estimate of memory.

Packing takes some 10 µs for each shape, however many requests have it. Rounding an amount up can
only overstate the demand, and the next plans see what is really left.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Final

from skate.wire.records import RESOURCE_PARTS, Amounts, Pairs, Shape

MOST_EXACT_SHAPES: Final = 1000
# From 1 MiB, each at most a quarter more than the last.
_STEPS: Final = [RESOURCE_PARTS * n << power for power in range(18, 50) for n in (4, 5, 6, 7)]


def with_memory_rounded(
    shapes: Sequence[tuple[Shape, int]], capacities: Iterable[int]
) -> Sequence[tuple[Shape, int]]:
    """No amount is rounded past one of `capacities`, so whatever fitted a node still does."""
    if len(shapes) <= MOST_EXACT_SHAPES:
        return shapes
    steps = sorted({*_STEPS, *capacities})
    rounded: list[tuple[Shape, int]] = []
    # By the amounts before and after memory's, which are sorted by name.
    tables: defaultdict[tuple[Amounts, Amounts, tuple[Pairs, ...]], list[int]]
    tables = defaultdict(lambda: [0] * len(steps))
    for shape, count in shapes:
        amounts = shape.resources
        after: Amounts = ()
        while amounts and (last := amounts[-1])[0] != "memory":
            amounts, after = amounts[:-1], (last, *after)
        if amounts and last[1] <= steps[-1] and not shape.group:
            tables[amounts[:-1], after, shape.selectors][bisect_left(steps, last[1])] += count
        else:
            rounded.append((shape, count))
    for (before, after, selectors), counts in tables.items():
        rounded += [
            (Shape((*before, ("memory", step), *after), selectors=selectors), count)
            for step, count in zip(steps, counts, strict=True)
            if count
        ]
    return rounded
