"""What the processes of a node and of control do alike as they start."""

import contextlib
import gc
import logging
import os
import signal
import sys
from collections.abc import Iterator
from typing import Final

from skate import system
from skate.wire.connection import Connection
from skate.wire.loop import Loop
from skate.wire.messages import ConfigureControl, ConfigureNode, Launched
from skate.wire.packets import failure

# A log that outgrows this is renamed to NAME.1, in place of the last.
LOG_LIMIT: Final = 16 << 20
_ROTATION_SECONDS: Final = 10.0


@contextlib.contextmanager
def starting(
    launcher: Connection, loop: Loop, settings: ConfigureControl | ConfigureNode
) -> Iterator[Launched]:
    """Tell the launcher how the start went.

    From then on SIGTERM raises SystemExit in the loop, and the parent's death does with code 1.
    """
    level = "INFO" if settings.has_own_log else "WARNING"
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=level)
    signal.signal(signal.SIGTERM, lambda *_: loop.call_from_thread(sys.exit))
    launched = Launched()
    try:
        system.allow_many_descriptors()
        if settings.has_own_log:
            system.adopt_own_log()
            loop.call_every(_ROTATION_SECONDS, lambda: system.rotate_own_log(LOG_LIMIT))
        if settings.parent_pid:
            # Not the socket's end, which a forked child of the parent may hold off.
            loop.watch(system.watch_exit(settings.parent_pid), lambda: sys.exit(1))
        yield launched
    except Exception as error:
        launched.error = failure(error)
    launcher.send(launched)
    launcher.flush(block=True)
    if launched.error:
        os._exit(1)
    gc.freeze()
