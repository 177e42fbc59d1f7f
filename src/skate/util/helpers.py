"""Results in the order in which they become ready."""

import itertools
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import skate
from skate.util.progress import TerminalBar

# A `wait` costs time for each reference in its list. So it is repeated only when an eighth of them
# are ready, or after several times that cost has passed, which keeps the whole linear.
_BATCH_FRACTION = 8
_PATIENCE_PER_REF = 10e-6


def as_completed(
    refs: Iterable[skate.ObjectRef[Any]],
    *,
    chunk_size: int = 10,
    yield_obj_refs: bool = False,
    progress: bool = True,
    **kwargs: Any,
) -> Iterator[Any]:
    """Yield the values as they become ready, reading at most `chunk_size` of them at a time.

    With `progress`, a slow loop shows a bar if stderr is a terminal. `kwargs` go to `wait`.
    """
    _check(chunk_size, kwargs)
    # Emptied as it is read, so that a value is freed once it has been yielded.
    queue = deque(refs)
    bar = TerminalBar(len(queue), progress)
    source = (queue.popleft() for _ in range(len(queue)))
    return _drain(source, sys.maxsize, chunk_size, yield_obj_refs, bar, kwargs)


def map_unordered(
    fn: Any,
    items: Iterable[Any],
    *,
    backpressure_size: int | None = 100,
    chunk_size: int = 10,
    yield_obj_refs: bool = False,
    progress: bool = True,
    **kwargs: Any,
) -> Iterator[Any]:
    """`as_completed` over `fn.remote(item)`, with at most `backpressure_size` results unread."""
    _check(chunk_size, kwargs)
    if backpressure_size is not None and backpressure_size < 1:
        raise ValueError(f"backpressure_size is {backpressure_size}; use 1 or more, or None")
    if not hasattr(fn, "remote"):
        raise TypeError(f"map_unordered takes a remote function or method, not {fn!r}")
    bar = TerminalBar(len(items) if isinstance(items, Sized) else None, progress)
    window = backpressure_size or sys.maxsize
    return _drain(map(fn.remote, items), window, chunk_size, yield_obj_refs, bar, kwargs)


def _check(chunk_size: int, wait_options: dict[str, Any]) -> None:
    if chunk_size < 1:
        raise ValueError(f"chunk_size is {chunk_size}; use 1 or more")
    if "num_returns" in wait_options:
        raise ValueError("num_returns cannot be set here; use chunk_size")
    skate.wait([], **wait_options)  # Checks the rest.


def _drain(
    source: Iterator[Any],
    window: int,
    chunk_size: int,
    yield_refs: bool,
    bar: TerminalBar,
    wait_options: dict[str, Any],
) -> Iterator[Any]:
    pending: list[Any] = []
    with bar:
        while pending := pending + list(itertools.islice(source, window - len(pending))):
            ready, pending = skate.wait(
                pending,
                num_returns=len(pending) // _BATCH_FRACTION or 1,
                timeout=len(pending) * _PATIENCE_PER_REF,
            )
            if not ready:
                ready, pending = skate.wait(pending, **wait_options)
            ready.reverse()
            while chunk := [ready.pop() for _ in range(min(chunk_size, len(ready)))]:
                bar.update(len(chunk))
                yield from chunk if yield_refs else skate.get(chunk)
