"""The caller's record of a task or actor call, from submission to its last reply."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import msgspec

from skate.wire.packets import CallOptions, Payload
from skate.wire.records import TaskRow

if TYPE_CHECKING:
    from skate.runtime.lineage import Recipe
    from skate.runtime.lines import Line
    from skate.runtime.references import Ref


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
    # Its `TaskKind`, encoded.
    kind: bytes
    max_pending: int = -1
    # Its calls go into the task table.
    recorded: bool = True


class Sink(Protocol):
    """Where a generator's items go."""

    def add(self, index: int, payload: Payload) -> None: ...
    def end(self, payload: Payload, kept: Sequence[object]) -> None: ...


# Untracked by the garbage collector, which would otherwise walk a million queued calls again and
# again. Its cycles, with the references that it returns, are broken when the call finishes.
class Call(msgspec.Struct, gc=False, eq=False):
    id: int
    ticket: int
    callee: Callee
    # The callee's, or one to the node that has the arguments.
    line: "Line"
    args: Payload
    # What the arguments need alive, and the references that are arguments themselves.
    kept: Sequence[object]
    dependencies: "Sequence[Ref]"
    retries_left: int
    # The ticket of the call that submitted this one.
    parent: int
    row: TaskRow
    # Empty once the call has finished.
    returns: "Sequence[Ref]" = ()
    unresolved: int = 0
    stream: Sink | None = None
    cancelled: bool = False
    recipe: "Recipe | None" = None
    is_rerun: bool = False

    def __call__(self, _: "Ref") -> None:
        """Note that a dependency has become ready."""
        self.unresolved -= 1
        if not self.unresolved and self.returns:
            self.line.caller.release(self)
