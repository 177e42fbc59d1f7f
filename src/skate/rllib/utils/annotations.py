"""Decorators that custom modules carry."""

from collections.abc import Callable
from typing import Any, TypeVar

Method = TypeVar("Method", bound=Callable[..., Any])


def override(parent: type) -> Callable[[Method], Method]:
    """Mark a method as replacing one of `parent`, and check that there is one."""

    def check(method: Method) -> Method:
        if not hasattr(parent, method.__name__):
            raise NameError(f"{parent.__name__} has no method {method.__name__} to override")
        return method

    return check
