"""Objects that this node keeps though no home counts their holders: it has died, or is leaving."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Final

if TYPE_CHECKING:
    from skate.node.node import Node

# How often to look whether any node still refers to them.
_REVIEW_SECONDS: Final = 1.0
_SETTLED_REVIEW_SECONDS: Final = 60.0


class Orphans:
    def __init__(self, node: "Node") -> None:
        self.ids: set[int] = set()
        self._node = node

    def keep(self, ids: Iterable[int]) -> None:
        was_empty = not self.ids
        self.ids.update(ids)
        if was_empty and self.ids:
            self._plan_review(set(), _REVIEW_SECONDS)

    def _plan_review(self, unheld_before: set[int], delay: float) -> None:
        """Free what two searches in a row find unheld: one can miss a reference on its way."""
        objects = self._node.objects

        def review() -> None:
            if ids := sorted(self.ids - objects.directory.entries.keys()):
                objects.search(ids, lambda held: judge(set(ids) - held.keys(), 2), True)
            else:
                judge(set(), 0)

        def judge(unheld: set[int], backoff: int) -> None:
            for id in sorted(unheld & unheld_before):
                self.ids.remove(id)
                objects.sharing.release_ward(id)
                if id in objects.store.blocks:
                    objects.free_block(id)
            if self.ids:
                longer = min(max(delay * backoff, _REVIEW_SECONDS), _SETTLED_REVIEW_SECONDS)
                self._plan_review(unheld - unheld_before, _REVIEW_SECONDS if unheld else longer)

        self._node.loop.call_later(delay, review)
