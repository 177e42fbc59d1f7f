"""Lets a class of the main script be the same class in every run of that script.

Such a class is pickled by value, and each run's is a new one. So a stored enum member would never
equal today's, nor a stored dataclass be an instance of today's. Here, a stored class gives way to
the one of its name that is in force: the script's own, or in a step or a method the first that it
loaded, which is its code's. Stored pickles name `named` and `complete`.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from skate.workflow import context

_names: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
_incomplete: weakref.WeakSet[type] = weakref.WeakSet()


def _of_this_script(name: str) -> type | None:
    script: Any = sys.modules["__main__"]
    found = functools.reduce(
        lambda owner, part: getattr(owner, part, None), name.split("."), script
    )
    return found if isinstance(found, type) and found.__module__ == "__main__" else None


def reduce(cls: type, by_value: Any) -> Any:
    """`by_value` is how cloudpickle would reduce the class."""
    name = _names.get(cls, cls.__qualname__)
    if cls not in _names and _of_this_script(name) is not cls:
        return by_value
    make, arguments, state, _, _, set_state = by_value
    return named, (name, make, arguments), (set_state, state), None, None, complete


def named(name: str, make: Callable[..., type], arguments: tuple[Any, ...]) -> type:
    in_force = context.current.classes if context.current else {}
    if (cls := in_force.get(name) or _of_this_script(name)) is None:
        cls = in_force[name] = make(*arguments)
        _names[cls] = name
        _incomplete.add(cls)
    return cls


def complete(cls: type, stored: tuple[Callable[[type, Any], None], Any]) -> None:
    if cls in _incomplete:
        set_state, state = stored
        set_state(cls, state)
        _incomplete.discard(cls)
