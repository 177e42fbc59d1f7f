"""Calls into the C library.

Builds of Python that are made to run on old systems, such as conda's, leave out `memfd_create` and
all of pidfds, whatever the machine has.
"""

import functools
import os
from typing import Any, Final

# The same on every architecture.
PIDFD_SEND_SIGNAL: Final = 424
PIDFD_OPEN: Final = 434
P_PIDFD: Final = 3


@functools.cache
def _library() -> Any:
    import ctypes

    return ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: int | bytes) -> int:
    import ctypes

    wide = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    result: int = getattr(_library(), name)(*wide)
    if result < 0:
        raise OSError(number := ctypes.get_errno(), f"{name}: {os.strerror(number)}")
    return result
