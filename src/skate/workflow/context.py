"""What the step or method that this process is running knows about itself."""

import contextlib
import functools
import hashlib
import itertools
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec

from skate.workflow.records import decode

_INSTALLED = (os.path.join(sys.prefix, "lib"), os.path.join(sys.base_prefix, "lib"))


class Settings(msgspec.Struct, frozen=True):
    """What `init` was given. A job has a manager for each such set."""

    storage: str
    large_values: str = ""
    max_running: int = -1
    max_pending: int = -1


class Setting(msgspec.Struct):
    """What a manager tells each task that it starts."""

    settings: Settings
    search_path: list[str]


class Running:
    def __init__(self, settings: Settings, key: str, workflow: int, actor: str) -> None:
        self.settings = settings
        self.key = key
        # The serial of the workflow for whose sake this runs, or 0.
        self.workflow = workflow
        # The virtual actor that this holds for writing, if any.
        self.actor = actor
        # The writes that it has begun with `run_async`, by their references.
        self.unfinished_writes: dict[Any, Any] = {}
        # The keys of the writes that it has seen fail since the last that succeeded.
        self.failed_writes: set[str] = set()
        # See `script_classes`.
        self.classes: dict[str, type] = {}
        self._calls: dict[str, Iterator[int]] = defaultdict(itertools.count)

    def key_of_next_call(self, target: str) -> str:
        """A key that the same call gets again when this is replayed."""
        call = f"{self.key}/{target}/{next(self._calls[target])}"
        return hashlib.sha256(call.encode()).hexdigest()[:32]


# Not a context variable, which the threads that a step starts would not see.
current: Running | None = None


@contextlib.contextmanager
def running(setting: bytes, key: str, workflow: int, actor: str = "") -> Iterator[Running]:
    global current
    current = Running(adopt(setting), key, workflow, actor)
    try:
        yield current
    finally:
        current = None


@functools.lru_cache(64)
def adopt(setting: bytes) -> Settings:
    """Let stored code import its neighbours, from whichever folder it is resumed."""
    decoded: Setting = decode(setting, Setting)
    sys.path += [path for path in decoded.search_path if path not in sys.path]
    return decoded.settings


def own_search_path() -> list[str]:
    """Where this program finds modules, other than in an installation."""
    return [os.path.abspath(path) for path in sys.path if not path.startswith(_INSTALLED)]


def idempotency_key() -> str:
    """Return a key that no other step has, and that this one has on every try and replay."""
    if current is None:
        raise RuntimeError("idempotency_key works only in a step or a virtual actor's method")
    return current.key
