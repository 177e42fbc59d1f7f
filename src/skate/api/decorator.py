"""`@remote`."""

from collections.abc import Callable, Generator
from typing import Any, ParamSpec, Protocol, TypeVar, overload

from skate.api.actor_class import ActorClass
from skate.api.remote_function import RemoteFunction
from skate.runtime.object_ref import ObjectRef
from skate.runtime.streams import ObjectRefGenerator

P = ParamSpec("P")
T = TypeVar("T")


class _Decorator(Protocol):
    @overload
    def __call__(self, target: type[T], /) -> ActorClass[T]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, target: Callable[P, Generator[T, Any, Any]], /
    ) -> RemoteFunction[P, ObjectRefGenerator[T]]: ...
    @overload
    def __call__(self, target: Callable[P, T], /) -> RemoteFunction[P, ObjectRef[T]]: ...


class _DecoratorOfAnyResults(Protocol):
    def __call__(self, target: Callable[P, Any], /) -> RemoteFunction[P, Any]: ...


@overload
def remote(target: type[T], /) -> ActorClass[T]: ...  # type: ignore[overload-overlap]
@overload
def remote(  # type: ignore[overload-overlap]
    target: Callable[P, Generator[T, Any, Any]], /
) -> RemoteFunction[P, ObjectRefGenerator[T]]: ...
@overload
def remote(target: Callable[P, T], /) -> RemoteFunction[P, ObjectRef[T]]: ...
@overload
def remote(*, num_returns: int | str, **options: Any) -> _DecoratorOfAnyResults: ...
@overload
def remote(**options: Any) -> _Decorator: ...
def remote(*targets: Any, **options: Any) -> Any:
    """Make a function run as a task, or a class as an actor: `@remote` or `@remote(**options)`."""

    def decorate(target: Any) -> Any:
        if isinstance(target, type):
            return ActorClass(target, options)
        if not callable(target) or isinstance(target, ActorClass | RemoteFunction):
            raise TypeError(f"@remote takes a function or a class, not {target!r}")
        return RemoteFunction(target, options)

    if len(targets) > 1:
        raise TypeError("@remote takes one function or class; give options as keywords")
    return decorate(targets[0]) if targets else decorate
