"""Progress bars that any task or actor can advance, and that the driver draws."""

from collections.abc import Iterable, Iterator, Sized
from typing import Any

from skate.runtime.screen import safe_print
from skate.util.progress import Bar

__all__ = ["safe_print", "tqdm"]


class tqdm(Bar):
    """The core of `tqdm.tqdm`. Bars are stacked as they appear, whatever their `position`."""

    def __init__(
        self,
        iterable: Iterable[Any] | None = None,
        desc: str | None = None,
        total: float | None = None,
        unit: str | None = None,
        position: int | None = None,
        flush_interval_s: float | None = None,
    ) -> None:
        if total is None and isinstance(iterable, Sized):
            total = len(iterable)
        super().__init__(total, desc or "", unit or "it", flush_interval_s)
        self._iterable = iterable

    def set_description(self, desc: str | None) -> None:
        self.desc = desc or ""
        self.update(0)

    def __iter__(self) -> Iterator[Any]:
        if self._iterable is None:
            raise ValueError("This bar has no iterable; give it one, or call update")
        with self:
            self.refresh()
            for item in self._iterable:
                yield item
                self.update()
