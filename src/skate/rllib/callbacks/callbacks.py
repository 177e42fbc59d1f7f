"""The events that a program can hook, and the calling of its hooks."""

from collections.abc import Callable, Iterable
from typing import Any

EPISODE_EVENTS = ("on_episode_created", "on_episode_start", "on_episode_step", "on_episode_end")
EVENTS = (
    "on_algorithm_init",
    "on_train_result",
    "on_evaluate_start",
    "on_evaluate_end",
    "on_checkpoint_loaded",
    "on_env_runners_recreated",
    "on_environment_created",
    *EPISODE_EVENTS,
)


class RLlibCallback:
    """Subclass this, and define methods named after `EVENTS` that take `**kwargs`."""


def _do_nothing(self: RLlibCallback, **arguments: Any) -> None:
    """What `super().on_...()` reaches."""


for _event in EVENTS:
    setattr(RLlibCallback, _event, _do_nothing)


class Hooks:
    """One process's callback objects and functions, by event."""

    def __init__(self, classes: Any, functions: dict[str, Any]) -> None:
        self._by_event: dict[str, list[Callable[..., Any]]] = {}
        for make in _as_list(classes):
            if not callable(make):
                raise TypeError(f"callbacks() takes a class, not the object {make!r}")
            callback = make()
            for event in dir(callback):
                if event.startswith("on_") and getattr(type(callback), event, 0) is not _do_nothing:
                    self._add(event, [getattr(callback, event)])
        for event, hooks in functions.items():
            self._add(event, _as_list(hooks))

    def _add(self, event: str, hooks: list[Callable[..., Any]]) -> None:
        if event not in EVENTS:
            raise NotImplementedError(
                f"skate.rllib does not support the callback {event}; it has {', '.join(EVENTS)}"
            )
        self._by_event.setdefault(event, []).extend(hooks)

    def has_any(self, events: Iterable[str]) -> bool:
        return any(map(self._by_event.get, events))

    def call(self, event: str, **arguments: Any) -> None:
        for hook in self._by_event.get(event, ()):
            hook(**arguments)


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
