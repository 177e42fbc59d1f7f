"""This process's place in a runtime, if it has one."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from skate.runtime.core import Core
    from skate.runtime.executor import Executor
    from skate.wire.packets import Spec

core: "Core | None" = None
# Set in workers only.
executor: "Executor | None" = None
# The call that this thread or asyncio task is executing.
call: "ContextVar[Spec | None]" = ContextVar("call", default=None)
# Stands for all that a call's place depends on besides its options: the runtime, and the placement
# group that the running task passes on. What was worked out under another scope is out of date.
scope = object()
# What has last words for the runtime, before a driver leaves it.
farewells: list[Callable[[], None]] = []


def enter(new: "Core | None") -> None:
    global core, scope
    core, scope = new, object()
