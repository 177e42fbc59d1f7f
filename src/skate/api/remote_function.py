"""Functions that run as tasks."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any, Self, overload

from skate.api import options as opts
from skate.api.calling import P, R_co, RemoteCallable
from skate.api.published import Published
from skate.api.signatures import Signature
from skate.runtime.calls import Callee
from skate.runtime.core import Core
from skate.wire.packets import encode
from skate.wire.records import TaskKind

_DEFAULT_MAX_RETRIES = 3


class RemoteFunction(RemoteCallable[P, R_co]):
    """What `@remote` makes of a function."""

    def __init__(self, function: Callable[P, Any], options: opts.Options) -> None:
        self._published = Published(function)
        self._name = self._published.name
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise ValueError(
                f"{self._name} is async, which a task cannot be; "
                "call it through asyncio.run in a plain function, or make it an actor's method"
            )
        self._signature = Signature(function)
        self._is_generator = opts.is_generator(function)
        self._options = opts.checked(opts.TASK, options, "a task")
        if options.get("num_gpus") and options.get("max_calls") is None:
            # Most frameworks free a GPU's memory only when their process ends.
            self._options["max_calls"] = 1
        self.__doc__ = function.__doc__
        self.__module__ = getattr(function, "__module__", None) or __name__
        self.__name__ = self._name
        self._show_signature()

    def _show_signature(self) -> None:
        """Give `.remote` the function's own name, docstring and signature, for `help`."""
        # Bound to a twin, since a cycle would keep what the function captured alive for longer.
        call = functools.partial(RemoteCallable.remote, self.options())
        vars(call).update(__name__=self._name, __doc__=self.__doc__, __wrapped__=self._function)
        vars(self)["remote"] = call

    @property
    def _function(self) -> Callable[P, Any]:
        function: Callable[P, Any] = self._published.code
        return function

    # `inspect.signature`, and so editors and `help`, follow this.
    __wrapped__ = _function

    @overload
    def options(self, *, num_returns: int | str, **options: Any) -> "RemoteFunction[P, Any]": ...
    @overload
    def options(self, **options: Any) -> Self: ...
    def options(self, **options: Any) -> "RemoteFunction[P, Any]":
        """Return the same function with some options changed."""
        if "max_calls" in options:
            raise ValueError("max_calls can be set only in @remote, not in .options()")
        variant: RemoteFunction[P, Any] = object.__new__(type(self))
        vars(variant).update(vars(self), _scope=None)
        vars(variant).pop("remote", None)
        variant._options = self._options | opts.checked(opts.TASK, options, "a task")
        return variant

    def bind(self, /, *args: Any, **kwargs: Any) -> Any:
        """Return a `FunctionNode`, which stands for this call in a graph."""
        from skate.dag import FunctionNode

        return FunctionNode(self, args, kwargs, self._options)

    def _prepare(self, core: Core) -> Callee:
        options = self._options
        num_returns, call_options = opts.call_options(options, self._name, self._is_generator)
        max_retries = options.get("max_retries")
        if max_retries is None:
            max_retries = os.environ.get("RAY_TASK_MAX_RETRIES", _DEFAULT_MAX_RETRIES)
        shape = opts.shape_of(options, 1, core.env)
        line = core.caller.task_line(shape)
        name = options.get("name") or self._name
        needs = (shape.resources, shape.selectors, shape.group, shape.bundle)
        kind = TaskKind(core.job.id, core.process, "NORMAL_TASK", self._name, name, 0, *needs)
        code = self._published.ref(core)
        return Callee(
            line,
            code._id,
            self._name,
            call_options,
            num_returns,
            int(max_retries),
            code,
            encode(kind),
        )

    def __repr__(self) -> str:
        return f"<remote function {self._name}>"
