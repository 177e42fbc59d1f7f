"""The caller's record of a task or actor call, from submission to its last reply."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import msgspec

from skate.wire.packets import CallOptions, Payload

if TYPE_CHECKING:
    from skate.runtime.lines import Line
    from skate.runtime.references import Ref
    from skate.runtime.streams import Stream


class Callee(msgspec.Struct):
    """What all calls of one function or method, under one set of options, have in common."""

    line: "Line"
    target: int | str
    # The name that errors show.
    name: str
    options: CallOptions | None
    num_returns: int
    max_retries: int
    # The published function, or the actor's token: each call keeps it alive.
    anchor: "Ref"
    max_pending: int = -1


# Untracked by the garbage collector, which would otherwise walk a million queued calls again and
# again. Its one cycle, with the references that it returns, is broken when the call finishes.
class Call(msgspec.Struct, gc=False, eq=False):
    id: int
    ticket: int
    callee: Callee
    args: Payload
    # The references inside the arguments, and those that are arguments themselves.
    kept: "Sequence[Ref]"
    dependencies: "Sequence[Ref]"
    retries_left: int
    # The ticket of the call that submitted this one.
    parent: int
    # Empty once the call has finished.
    returns: "Sequence[Ref]" = ()
    unresolved: int = 0
    stream: "Stream | None" = None
    cancelled: bool = False

    def __call__(self, _: "Ref") -> None:
        """Note that a dependency has become ready."""
        self.unresolved -= 1
        if not self.unresolved and self.returns:
            self.callee.line.caller.release(self)
