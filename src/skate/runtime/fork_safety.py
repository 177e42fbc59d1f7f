"""When the user's code forks, the child leaves the runtime to its parent."""

import os

from skate.runtime import current, interrupts


def _leave_runtime() -> None:
    if core := current.core:
        current.enter(None)
        current.executor = None
        core.abandon_after_fork()
        interrupts.unguard_signals()


os.register_at_fork(after_in_child=_leave_runtime)
