"""Decorators that say how stable a function or class is, each usable with or without arguments."""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Any


class RayDeprecationWarning(DeprecationWarning):
    """Unlike its base, it is shown by default, once for each module."""


if not sys.warnoptions:
    warnings.filterwarnings("module", category=RayDeprecationWarning)


def PublicAPI(
    target: Any = None, /, *, stability: str = "stable", api_group: str = "Others"
) -> Any:
    """Mark an interface for end users."""
    if stability not in ("stable", "beta", "alpha"):
        raise ValueError(f"stability is {stability!r}; use 'stable', 'beta' or 'alpha'")
    note = "" if stability == "stable" else f"PublicAPI ({stability}): it may still change."
    return _annotate(target, note)


def DeveloperAPI(target: Any = None, /) -> Any:
    """Mark an interface for authors of libraries."""
    return _annotate(target, "DeveloperAPI: it may change in any minor release.")


def Deprecated(target: Any = None, /, *, message: str = "", warning: bool = False) -> Any:
    """Mark an interface that is to be removed. With `warning`, each use says so."""
    if target is None:
        return functools.partial(Deprecated, message=message, warning=warning)
    note = f"DEPRECATED: a later release may remove it. {message}".rstrip()
    _annotate(target, note)
    if not warning:
        return target
    text = f"{getattr(target, '__qualname__', 'This')} is deprecated. {message}".rstrip()
    if isinstance(target, type):
        target.__init__ = _warning_first(target.__init__, text)  # type: ignore[misc]
        return target
    if isinstance(target, property):
        return target.getter(_warning_first(target.__get__, text))
    return _warning_first(target, text)


def _annotate(target: Any, note: str) -> Any:
    if target is None:
        return functools.partial(_annotate, note=note)
    if note:
        target.__doc__ = f"{inspect.cleandoc(target.__doc__ or '')}\n\n{note}".lstrip()
    return target


def _warning_first(function: Callable[..., Any], text: str) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        warnings.warn(text, RayDeprecationWarning, stacklevel=2)
        return function(*args, **kwargs)

    return wrapper
