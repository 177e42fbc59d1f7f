"""The node's record of shared objects: their payloads, and who holds them. It does no I/O.

An object is shared from the moment a reference to it leaves the process that made it. From then on
it lives while a process, a job, an actor's recipe or another object holds it, whoever has died.
Holds are counted, so one that is given while an earlier one is being dropped is not lost.
"""

from collections.abc import Callable, Container, Hashable, Iterable

from skate.exceptions import ObjectFreedError, OwnerDiedError
from skate.wire.packets import Packed, Payload, failure, maker_of

Waiter = Callable[[int, Payload], None]


class Entry:
    __slots__ = ("children", "holds", "payload", "waiters")

    def __init__(self) -> None:
        self.holds = 0
        self.payload: Payload | None = None
        self.children: Iterable[int] = ()
        self.waiters: list[Waiter] | None = None


class Directory:
    def __init__(
        self,
        on_free: Callable[[int, Payload | None], None],
        on_unknown: Callable[[int], Entry | None] = lambda _: None,
    ) -> None:
        self.entries: dict[int, Entry] = {}
        self.held: dict[Hashable, dict[int, int]] = {}
        self._on_free = on_free
        self._on_unknown = on_unknown

    def share(self, holder: Hashable, objects: list[tuple[int, Payload | None]]) -> None:
        for id, payload in objects:
            if id not in self.entries:
                self.entries[id] = Entry()
                if payload is not None:
                    self.fulfil(id, payload)
        self.hold(holder, [id for id, _ in objects])

    def fulfil(self, id: int, payload: Payload) -> None:
        entry = self.entries.get(id)
        if entry is None or entry.payload is not None:
            return
        entry.payload = payload
        if isinstance(payload, Packed):
            entry.children = [
                child
                for child in payload.children
                if child in self.entries or self._on_unknown(child)
            ]
            for child in entry.children:
                self.entries[child].holds += 1
        waiters, entry.waiters = entry.waiters, None
        for waiter in waiters or ():
            waiter(id, payload)

    def when_ready(self, id: int, waiter: Waiter) -> None:
        entry = self.entries.get(id)
        if entry is None:
            text = "The object was freed: every process that held a reference to it has ended."
            waiter(id, failure(ObjectFreedError(text)))
        elif entry.payload is not None:
            waiter(id, entry.payload)
        elif entry.waiters is None:
            entry.waiters = [waiter]
        else:
            entry.waiters.append(waiter)

    def hold(self, holder: Hashable, ids: Iterable[int]) -> None:
        held = self.held.setdefault(holder, {})
        for id in ids:
            if entry := self.entries.get(id) or self._on_unknown(id):
                entry.holds += 1
                held[id] = held.get(id, 0) + 1

    def count(self, holder: Hashable, id: int) -> int:
        return self.held.get(holder, {}).get(id, 0)

    def drop(self, holder: Hashable, ids: Iterable[int]) -> None:
        held = self.held.get(holder, {})
        released = []
        for id in ids:
            if count := held.pop(id, 0):
                released.append(id)
                if count > 1:
                    held[id] = count - 1
        self._release(released)

    def forget(self, holder: Hashable, processes: Container[int] = (), why: str = "") -> None:
        """Drop all that a holder has. If it is a process, fail what it had yet to finish."""
        held = self.held.pop(holder, {})
        for id in held:
            if maker_of(id) in processes and self.entries[id].payload is None:
                text = f"The process that submitted this task {why} before the task finished."
                self.fulfil(id, failure(OwnerDiedError(text)))
        self._release([id for id, count in held.items() for _ in range(count)])

    def _release(self, ids: list[int]) -> None:
        # A loop, since a chain of nested objects can be deeper than the stack.
        while ids:
            id = ids.pop()
            entry = self.entries[id]
            entry.holds -= 1
            if not entry.holds:
                del self.entries[id]
                ids += entry.children
                self._on_free(id, entry.payload)
