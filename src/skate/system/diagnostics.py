"""Stacks of processes that cannot answer, and a daemon's own log."""

import contextlib
import faulthandler
import os
import signal
import stat

from skate.system.memory import shared_memory

_DUMP_SIGNAL = signal.SIGRTMIN + 6
_DUMP_FILE = "skate-stacks-"


def allow_stack_dumps(thread: int) -> None:
    """The signal will go to this thread, since it would cut short a `sleep` in the user's C."""
    faulthandler.register(_DUMP_SIGNAL, shared_memory(f"{_DUMP_FILE}{thread}", 0))


def request_stack_dump(pid: int) -> None:
    # A process that has no file has no handler either, and the signal would end it.
    with contextlib.suppress(OSError):
        thread = os.readlink(_dump_file(pid)).partition(_DUMP_FILE)[2].split()[0]
        os.stat(f"/proc/{pid}/task/{thread}")
        os.kill(int(thread), _DUMP_SIGNAL)


def take_stack_dump(pid: int) -> str:
    try:
        with open(_dump_file(pid), "r+b") as file:
            dump = file.read()
            file.truncate(0)
    except OSError:
        return ""
    # The process writes on from where it was, after a hole.
    return dump.lstrip(b"\0").decode(errors="replace")


def _dump_file(pid: int) -> str:
    with contextlib.suppress(OSError):
        for entry in os.scandir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                if os.readlink(entry.path).startswith(f"/memfd:{_DUMP_FILE}"):
                    return entry.path
    return ""


_own_log = ""


def own_log() -> str:
    return _own_log


def adopt_own_log() -> None:
    """Note that this process's output is a file of its own, which it may rotate."""
    global _own_log
    if stat.S_ISREG(os.fstat(2).st_mode):
        _own_log = os.readlink("/proc/self/fd/2")


def rotate_own_log(limit: int) -> None:
    with contextlib.suppress(OSError):
        if _own_log and os.fstat(2).st_size > limit:
            os.replace(_own_log, f"{_own_log}.1")
            fd = os.open(_own_log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            os.dup2(fd, 1)
            os.dup2(fd, 2)
            os.close(fd)
