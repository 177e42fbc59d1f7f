"""This process's side of distributed reference counting.

The node knows only the objects whose references have left their maker (see `Directory`). This
process holds each of those for as long as its `ObjectRef` lives, and sends the news in batches.

A reference that arrives inside a value is safe as long as that value is: the caller holds the
arguments of a call until it is answered. So the claim on it may wait for the next message or reply,
and is never sent at all if the reference has gone by then. Claims always go before drops.
"""

import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import chain, repeat
from typing import TYPE_CHECKING, Any

from skate.exceptions import RaySystemError
from skate.runtime import current
from skate.runtime.object_ref import BORROWED, ObjectRef, new_ref, resolve
from skate.wire.messages import Drop, Hold, Keep, Message, Share, Unpin, Values
from skate.wire.packets import Packed, Payload

if TYPE_CHECKING:
    from skate.runtime.core import Core

Ref = ObjectRef[Any]


class _Watch(weakref.ref[Ref]):
    __slots__ = ("held", "id")
    id: int
    # The node counts this process as a holder.
    held: bool


class PinnedBlock:
    """Keeps a block where it is, for as long as this lives."""

    __slots__ = ("__weakref__", "_block", "_refs")

    def __init__(self, refs: "References", block: int) -> None:
        self._refs = refs
        self._block = block
        refs.pins[id(self)] = weakref.ref(self)

    def __del__(self) -> None:
        self._refs.unpinned.append(self._block)
        self._refs.pins.pop(id(self), None)
        self._refs.mark_news()


class References:
    def __init__(self, core: "Core") -> None:
        self.table: dict[int, _Watch] = {}
        self.has_news = False
        # For a fork to find. A `WeakSet` could not be read while another thread adds to it.
        self.pins: dict[int, weakref.ref[PinnedBlock]] = {}
        # Finalizers run anywhere, inside the lock too, so they only append to these two.
        self.unpinned: deque[int] = deque()
        self._collected: deque[_Watch] = deque()
        self._claims: list[_Watch] = []
        self._surplus: list[int] = []
        # Unfinished objects of this process that others may be waiting for.
        self.promised: set[Ref] = set()
        self._core = core
        self._callback = self._on_collected
        core.link.handlers[Values] = self._on_values

    def share(self, refs: Iterable[Ref]) -> None:
        """Tell the node of objects, before references to them leave this process."""
        core = self._core
        with core.lock:
            fresh: list[tuple[int, Payload | None]] = []
            for ref in refs:
                if ref._core is not core:
                    raise stale_error(ref)
                if ref._id not in self.table:
                    self._track(ref, True)
                    fresh.append((ref._id, ref._payload))
                    if ref._payload is None:
                        self.promised.add(ref)
                        core.subscribe(ref, self._keep_promise)
                        core.pump.hurry()
                    else:
                        self._pass_on(ref)
            if fresh:
                core.link.post(Share(fresh))

    def keep_for_job(self, ref: Ref) -> None:
        self.share([ref])
        self._core.link.post(Keep(ref._id))

    def hold_new(self, id: int, payload: Payload | None = b"") -> Ref:
        """Return a reference to an object that the next message will create for this holder."""
        ref = new_ref(self._core, id, BORROWED, payload)
        with self._core.lock:
            if (old := self.table.get(id)) and (alive := old()):
                # The hold to come is one too many. Its drop must not overtake it.
                self._core.later(lambda: self.accept_gifts([id]))
                return alive
            self._track(ref, True)
        return ref

    def adopt(self, ids: Iterable[int], carried: Iterable[bytes | None] = ()) -> list[Ref]:
        """Return references for ids that arrived from elsewhere."""
        core, table = self._core, self.table
        refs = []
        with core.lock:
            claims = self._claims
            for id, payload in zip(ids, chain(carried, repeat(None)), strict=False):
                watch = table.get(id)
                if watch is None or (ref := watch()) is None:
                    ref = new_ref(core, id, BORROWED, payload)
                    claims.append(self._track(ref, False))
                refs.append(ref)
            if claims:
                self.mark_news()
        return refs

    def adopt_one(self, id: int) -> Ref:
        return self.adopt((id,))[0]

    def adopt_children(self, payload: Payload) -> Sequence[Ref]:
        if type(payload) is Packed and (payload.refs or payload.block):
            return self.adopt(payload.children, payload.carried)
        return ()

    def accept_gifts(self, ids: list[int]) -> None:
        """Account for holds that the node has added for this process, unasked."""
        for id in ids:
            watch = self.table.get(id)
            if watch is not None and not watch.held and watch() is not None:
                watch.held = True
            else:
                self._surplus.append(id)
        self.mark_news()

    def mark_news(self) -> None:
        self.has_news = True
        self._core.pump.nudge()

    def take_news(self) -> list[Message]:
        if not self.has_news:
            return []
        self.has_news = False
        # A reference that dies from here on is dropped next time, after its claim.
        collected = [self._collected.popleft() for _ in range(len(self._collected))]
        unpinned = [self.unpinned.popleft() for _ in range(len(self.unpinned))]
        claims, self._claims = self._claims, []
        drops, self._surplus = self._surplus, []
        holds = []
        for watch in claims:
            if not watch.held and watch() is not None:
                watch.held = True
                holds.append(watch.id)
        for watch in collected:
            if self.table.get(watch.id) is watch:
                del self.table[watch.id]
            if watch.held:
                drops.append(watch.id)
        kinds = ((Hold, holds), (Unpin, unpinned), (Drop, drops))
        return [kind(ids) for kind, ids in kinds if ids]

    def fail_unfinished(self, error: Packed) -> None:
        for watch in list(self.table.values()):
            if (ref := watch()) and ref._payload is None:
                resolve(ref, error)

    def _track(self, ref: Ref, held: bool) -> _Watch:
        watch = self.table[ref._id] = _Watch(ref, self._callback)
        watch.id = ref._id
        watch.held = held
        return watch

    def _on_collected(self, watch: _Watch) -> None:
        self._collected.append(watch)
        if not self.has_news:
            self.mark_news()

    def _pass_on(self, ref: Ref) -> None:
        if ref._kept:
            self._core.values.excuse(ref)
            self._core.lineage.lend(ref)

    def _keep_promise(self, ref: Ref) -> None:
        assert ref._payload is not None
        self.promised.discard(ref)
        self._core.pump.urgent -= 1
        self._pass_on(ref)
        self._core.link.post(Values([(ref._id, ref._payload)]))

    def _on_values(self, message: Values) -> None:
        for id, payload in message.objects:
            watch = self.table.get(id)
            if watch and (ref := watch()) and ref._payload is None:
                resolve(ref, payload, self.adopt_children(payload))


def stale_error(ref: Ref) -> RaySystemError:
    return RaySystemError(f"{ref} belongs to another runtime, or to one that has been shut down.")


def reduce_nested(ref: Ref) -> tuple[Any, ...]:
    return nested, (ref._id,)


def nested(id: int) -> Ref | None:
    """Unpickle a reference. Whoever unpickles a value has adopted its children first."""
    return current.core.refs.table[id]()  # type: ignore[union-attr]
