"""What runs in each process of a `Pool`."""

import traceback
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import skate

# The results of a chunk of calls, and the first of them that is an exception.
Outcome = tuple[list[Any], Exception | None]


class PoolTaskError(Exception):
    """Stands in for the result of a call that raised `underlying`."""

    def __init__(self, underlying: Exception) -> None:
        super().__init__(underlying)
        self.underlying = underlying


class PoolActor:
    def __init__(
        self, initializer: Callable[..., object] | None, initargs: Iterable[Any], after: object
    ) -> None:
        """`after` is unused: passing a reference there delays the start until it is ready."""
        self._function_ref: object = None
        self._function: Any = None
        if initializer is not None:
            initializer(*initargs)

    def apply(
        self, function: Callable[..., Any], args: Iterable[Any], kwargs: Mapping[str, Any]
    ) -> Outcome:
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            result = _failure(error)
        return _outcome([result])

    def map(self, function: Any, chunk: Iterable[Any], star: bool) -> Outcome:
        """A function with many calls to come is a reference in a list, to be unpickled once."""
        if type(function) is list:
            if function[0] != self._function_ref:
                self._function_ref, self._function = function[0], skate.get(function[0])
            function = self._function
        results = []
        for item in chunk:
            try:
                results.append(function(*item) if star else function(item))
            except Exception as error:
                results.append(_failure(error))
        return _outcome(results)


def _outcome(results: list[Any]) -> Outcome:
    # As on Ray, an exception that was returned counts as a failure too.
    failed = any(issubclass(kind, Exception) for kind in set(map(type, results)))
    return results, first_failure(results) if failed else None


def first_failure(results: list[Any]) -> Exception:
    return next(result for result in results if isinstance(result, Exception))


def _failure(error: Exception) -> PoolTaskError:
    """Wrap the error with its traceback as text, since pickling drops the real one."""
    assert error.__traceback__ is not None
    lines = traceback.format_exception(type(error), error, error.__traceback__.tb_next)
    failure = PoolTaskError(error)
    failure.add_note("".join(lines).rstrip())
    return failure
