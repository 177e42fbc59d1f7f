"""Checking a call's arguments in the caller, so that a mistake shows where it was made."""

import inspect
import sys
from collections.abc import Callable
from inspect import Parameter
from typing import Any

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class Signature:
    """The form of a parameter list, without the defaults and annotations that may not pickle."""

    def __init__(self, function: Callable[..., Any], skip_self: bool = False) -> None:
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):  # Some built-in functions do not tell theirs.
            parameters = [Parameter("args", _VARIADIC[0]), Parameter("kwargs", _VARIADIC[1])]
        if skip_self and parameters and parameters[0].kind in _POSITIONAL:
            del parameters[0]
        self._parameters = [(p.name, int(p.kind), p.default is not p.empty) for p in parameters]
        required = [p for p in parameters if p.default is p.empty and p.kind not in _VARIADIC]
        most = sum(p.kind in _POSITIONAL for p in parameters)
        if any(p.kind is Parameter.VAR_POSITIONAL for p in parameters):
            most = sys.maxsize - 1
        if any(p.kind is Parameter.KEYWORD_ONLY for p in required):
            most = -1
        # The numbers of arguments that are right for a call with no keywords.
        self.counts = range(len(required), most + 1)
        self._accepted: set[tuple[object, ...]] = set()

    def check(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        form = (len(args), *kwargs)
        if form in self._accepted:
            return
        parameters = [
            Parameter(label, kind, default=None if optional else Parameter.empty)  # type: ignore[arg-type]
            for label, kind, optional in self._parameters
        ]
        try:
            inspect.Signature(parameters).bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"Wrong arguments for {name}: {error}") from None
        if len(self._accepted) < 64:
            self._accepted.add(form)
