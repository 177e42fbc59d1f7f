"""How the ranks of a group find each other: through a named actor, so that no port is opened.

The actor lives while a rank holds its handle. Each time that all ranks have arrived it starts a new
round, so a group that takes the name of an earlier one never reads that one's addresses.
"""

import asyncio
import functools
from collections import defaultdict
from typing import Any

import skate
from skate.exceptions import ActorDiedError
from skate.extras import import_from_extra


class _Meeting:
    def __init__(self) -> None:
        self._round = 0
        self._terms = ""
        self._arrived: dict[int, asyncio.Future[int]] = {}
        self._values: dict[str, bytes] = {}
        self._is_set: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)

    async def join(self, name: str, rank: int, size: int, backend: str, seconds: float) -> int:
        terms = f"{size} ranks on {backend}"
        if self._arrived and terms != self._terms:
            raise ValueError(f"Rank {rank} of {name!r} expects {terms}, but others {self._terms}")
        if rank in self._arrived:
            # The later one stays, since the earlier may be a process that has died.
            self._arrived[rank].set_exception(ValueError(f"Rank {rank} of {name!r} joined twice"))
        self._terms = terms
        complete = self._arrived[rank] = asyncio.Future[int]()
        if len(self._arrived) == size:
            self._round += 1
            while self._arrived:
                self._arrived.popitem()[1].set_result(self._round)
        await asyncio.wait([complete], timeout=seconds)
        if not complete.done():
            absent = sorted(set(range(size)) - set(self._arrived))
            del self._arrived[rank]
            raise TimeoutError(f"The ranks {absent} did not join {name!r} within {seconds:g} s")
        return complete.result()

    async def put(self, key: str, value: bytes) -> None:
        self._values[key] = value
        self._is_set[key].set()

    async def read(self, key: str) -> bytes:
        await self._is_set[key].wait()
        return self._values[key]

    async def has(self, keys: list[str]) -> bool:
        return all(key in self._values for key in keys)


_MeetingActor = skate.remote(_Meeting)


def meet(name: str, rank: int, size: int, backend: str, seconds: float) -> Any:
    """Wait for all ranks, and return a `torch.distributed.Store` that only they share."""

    def join() -> Any:
        meeting = _MeetingActor.options(name=f"collective:{name}", get_if_exists=True).remote()
        number = skate.get(meeting.join.remote(name, rank, size, backend, seconds))
        return _store_class()(meeting, f"{number}/", seconds)

    try:
        return join()
    except ActorDiedError:  # It belonged to an earlier group, and ended with that.
        return join()


@functools.cache
def _store_class() -> Any:
    base: Any = import_from_extra("torch.distributed", "train").Store

    class Store(base):  # type: ignore[misc]
        def __init__(self, meeting: Any, prefix: str, seconds: float) -> None:
            super().__init__()
            self._meeting, self._prefix, self._seconds = meeting, prefix, seconds

        def set(self, key: str, value: bytes) -> None:
            skate.get(self._meeting.put.remote(self._prefix + key, value))

        def get(self, key: str) -> Any:
            return skate.get(self._meeting.read.remote(self._prefix + key), timeout=self._seconds)

        def wait(self, keys: list[str], timeout: object = None) -> None:
            for key in keys:
                self.get(key)

        def check(self, keys: list[str]) -> Any:
            return skate.get(self._meeting.has.remote([self._prefix + key for key in keys]))

    return Store
