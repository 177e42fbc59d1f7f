"""When the user's code forks, the child leaves the runtime to its parent.

Arrays that the child inherits still point into shared memory, so the parent keeps their blocks
pinned for it. It learns from the end of a pipe when the child and its own children have gone.
"""

import os
import threading

from skate.runtime import current, interrupts

# For each thread that is forking: the two ends of the pipe, and the pins.
_forking: dict[int, tuple[int, int, list[object]]] = {}


def _gather_pins() -> None:
    if (core := current.core) and not core.closed:
        core.values.recent_pins = {}
        if pins := core.refs.pins.copy().values():
            _forking[threading.get_ident()] = (*os.pipe(), [pin() for pin in pins])


def _keep_pins_for_child() -> None:
    if forking := _forking.pop(threading.get_ident(), None):
        reader, writer, pins = forking
        os.close(writer)
        threading.Thread(target=_keep, args=(pins, reader), name="skate-fork", daemon=True).start()


def _keep(pins: list[object], reader: int) -> None:
    os.read(reader, 1)
    os.close(reader)


def _leave_runtime() -> None:
    if core := current.core:
        current.enter(None)
        current.executor = None
        core.abandon_after_fork()
        interrupts.unguard_signals()
    _forking.clear()


os.register_at_fork(
    before=_gather_pins, after_in_parent=_keep_pins_for_child, after_in_child=_leave_runtime
)
