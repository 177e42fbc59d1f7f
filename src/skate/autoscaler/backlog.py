"""Requests that want room, kept so that finding what fits a node does not mean trying them all.

Requests that name the same resources form a *family*, in which a request is only a tuple of
amounts. The tuples are sorted, so the largest that fits is found by bisection.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping
from operator import floordiv, lt
from typing import NamedTuple

from skate.wire.records import Amounts, Pairs
from skate.wire.shapes import describe_needs, label_matches

Size = tuple[int, ...]


class Need(NamedTuple):
    amounts: Amounts
    selector: Pairs = ()
    # The node types that may be launched on its account.
    types: tuple[str, ...] = ()
    # Words to follow its description.
    origin: str = ""

    def describe(self, count: int) -> str:
        return f"{count} x {describe_needs(self.amounts, [self.selector])}{self.origin}"


def accepts(selector: Pairs, labels: Mapping[str, str]) -> bool:
    return all(label_matches(labels.get(key), condition) for key, condition in selector)


class Family:
    def __init__(self, rank: int, names: tuple[str, ...], like: Need, counts: dict[Size, int]):
        self.rank = rank
        self.names = names
        self.like = like
        self.counts = counts
        self.sizes = sorted(counts)
        self.least = tuple(map(min, zip(*counts, strict=True)))

    def need(self, size: Size) -> Need:
        return self.like._replace(amounts=tuple(zip(self.names, size, strict=True)))

    def fill(self, room: dict[str, int], picks: list["Pick"]) -> None:
        """Take from the room for as many as fit, the largest first."""
        sizes = self.sizes
        left = bound = tuple([room.get(name, 0) for name in self.names])
        end = len(sizes)
        while (end := bisect_right(sizes, bound, 0, end) - 1) >= 0:
            size = sizes[end]
            if count := min([self.counts[size], *map(floordiv, left, size)]):
                picks.append((self, size, count))
                left = bound = tuple([has - count * n for has, n in zip(left, size, strict=True)])
                if any(map(lt, left, self.least)):
                    break
            else:
                short = list(map(lt, left, size)).index(True)
                bound = size[:short] + left[short:]
        room.update(zip(self.names, left, strict=True))


# So many requests of one size.
Pick = tuple[Family, Size, int]


class Backlog:
    def __init__(self, needs: Iterable[tuple[Need, int]]) -> None:
        self.count = 0
        tables: dict[tuple[tuple[str, ...], Pairs, tuple[str, ...], str], dict[Size, int]] = {}
        for (amounts, selector, types, origin), count in needs:
            names, size = zip(*amounts, strict=True) if amounts else ((), ())
            counts = tables.setdefault((names, selector, types, origin), {})
            counts[size] = counts.get(size, 0) + count
            self.count += count
        # Those with the fewest choices come first.
        keys = sorted(tables, key=lambda k: ("GPU" not in k[0], len(k[2]), -len(k[0]), k))
        self._families = [
            Family(rank, key[0], Need((), *key[1:]), tables[key]) for rank, key in enumerate(keys)
        ]

    def pick(self, room: dict[str, int], labels: Mapping[str, str]) -> list[Pick]:
        """Say what one node would hold, and take that from its room but not from the backlog."""
        picks: list[Pick] = []
        for family in self._families:
            for name, least in zip(family.names, family.least, strict=True):
                if room.get(name, 0) < least:
                    break
            else:
                if not family.like.selector or accepts(family.like.selector, labels):
                    family.fill(room, picks)
        return picks

    def remove(self, picks: Iterable[Pick], times: int = 1) -> None:
        for family, size, count in picks:
            self.count -= count * times
            family.counts[size] -= count * times
            if not family.counts[size]:
                del family.counts[size], family.sizes[bisect_left(family.sizes, size)]
                if not family.sizes:
                    self._families.remove(family)

    def __iter__(self) -> Iterator[tuple[Need, int]]:
        for family in self._families:
            for size in reversed(family.sizes):
                yield family.need(size), family.counts[size]
