"""Keeps Ctrl-C and cancellation from landing in the middle of the runtime's bookkeeping.

Python runs a signal handler between any two calls of the main thread. If that thread is changing
the runtime's state, the handler raises nothing, and has the signal sent again once it has finished.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import signal
import threading
from types import FrameType

from skate.runtime import current

# An exception raised in one of these would be printed and lost.
_FINALIZERS = {"__del__", "_on_collected"}
_FINALIZER_DEPTH = 3


def postponed(signum: int, frame: FrameType | None) -> bool:
    """If now is a bad moment for a handler to raise, arrange for the signal to come again."""
    core = current.core
    if core is None or not (core.pump.holds_lock() or _in_finalizer(frame)):
        return False
    main = threading.get_ident()

    def resend() -> None:
        with core.lock:
            signal.pthread_kill(main, signum)

    _thread.start_new_thread(resend, ())
    return True


def _in_finalizer(frame: FrameType | None) -> bool:
    for _ in range(_FINALIZER_DEPTH):
        if frame is None or not frame.f_globals.get("__name__", "").startswith("skate."):
            break
        if frame.f_code.co_name in _FINALIZERS:
            return True
        frame = frame.f_back
    return False


def _on_ctrl_c(signum: int, frame: FrameType | None) -> None:
    if not postponed(signum, frame):
        raise KeyboardInterrupt


def guard_ctrl_c() -> None:
    """Stand in for Python's own handler, which notebooks put back before every cell."""
    # `signal.getsignal` takes a microsecond to find out that a function is not an enum member.
    if _signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        _set_handler(_on_ctrl_c)


def unguard_ctrl_c() -> None:
    if signal.getsignal(signal.SIGINT) is _on_ctrl_c:
        _set_handler(signal.default_int_handler)


def _set_handler(handler: object) -> None:
    if threading.current_thread() is threading.main_thread():
        _signal.signal(signal.SIGINT, handler)
