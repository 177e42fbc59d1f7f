"""Decides which thread reads this process's sockets.

Handing a reply from a reading thread to a waiting one costs more than the rest of a call, so a
thread that waits does the reading itself: it is the *leader*. Other waiting threads are *followers*
and sleep until the leader wakes them. A background thread leads when nobody else does, but keeps
out of the way, napping, while the program is busy with calls: every reply would otherwise make it
fight the program for the GIL. It leads at once if something `urgent` waits for a reply.

One lock guards all of the runtime's state in this process. Handlers run under it, must accept a
descriptor that is no longer ready, and run no user code.
"""

import threading
import time
from collections.abc import Callable, Iterable
from typing import Final

from skate import system
from skate.wire.polling import Poller

_NAP_SECONDS: Final = 0.002
# The kernel refuses timeouts of more than 24 days.
_LONGEST_WAIT: Final = 86400.0

Handler = Callable[[int], None]


class Waiter:
    """A blocked thread, which goes on when `remaining` is no longer positive."""

    __slots__ = ("gate", "pump", "remaining", "thread")

    def __init__(self, pump: "Pump", remaining: int) -> None:
        self.pump = pump
        self.remaining = remaining
        self.gate: threading.Lock | None = None
        self.thread = 0

    def __call__(self, _: object) -> None:
        self.remaining -= 1
        if not self.remaining:
            if self.gate:
                self.gate.release()
            elif self.pump.leader is self:
                self.pump.nudge()


class Pump:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.holds_lock: Callable[[], bool] = self.lock._is_owned  # type: ignore[attr-defined]
        self.poller = Poller()
        self.leader: Waiter | None = None
        # The program has used the runtime since the background thread last looked.
        self.active = False
        self.urgent = 0
        self.closed = False
        # Runs after every round of events, and says by what monotonic time it must run again.
        self.housekeep: Callable[[], float | None] = lambda: None
        self._handlers: dict[int, Handler] = {}
        self._leader_asleep = False
        self._doorbell = system.Doorbell()
        self.poller.register(self._doorbell.fd, system.READABLE)
        self._background = Waiter(self, 1)
        self._parked = False
        self._alarm = threading.Lock()
        self.thread = threading.Thread(target=self._stand_by, name="skate-io", daemon=True)

    def start(self) -> None:
        self.thread.start()

    def watch(self, fd: int, handler: Handler) -> None:
        self._handlers[fd] = handler
        self.poller.register(fd, system.READABLE)

    def unwatch(self, fd: int) -> None:
        if self._handlers.pop(fd, None):
            self.poller.unregister(fd)

    def nudge(self) -> None:
        """See that housekeeping runs soon. It takes no lock, so finalizers may call it."""
        self.active = True
        if self._leader_asleep:
            self._leader_asleep = False
            self._doorbell.ring()

    def replan(self) -> None:
        """Housekeeping has a new deadline."""
        self.nudge()
        if self._parked:
            self._rouse()

    def hurry(self) -> None:
        """Count one more urgent matter. Whoever settles it takes one from `urgent`."""
        self.urgent += 1
        if self.leader is None:
            self._rouse()

    def poll_now(self) -> None:
        """Handle whatever has arrived, without waiting."""
        with self.lock:
            self.active = True
            self._handle(self.poller.wait(0), self.leader is None)
            self.housekeep()

    def block(self, waiter: Waiter, timeout: float | None) -> bool:
        """Wait until the waiter is satisfied or the time is up, and say which it was."""
        deadline = None if timeout is None else time.monotonic() + timeout
        waiter.thread = threading.get_ident()
        # A finalizer or signal handler may get here while its own thread holds the lock or leads.
        outer = self.leader
        if outer and outer.thread != waiter.thread and not self.holds_lock():
            outer = None
        events: Iterable[tuple[int, int]] = ()
        expired = False
        try:
            while True:
                with self.lock:
                    self.active = True
                    leading = self.leader is waiter
                    if leading:
                        self._leader_asleep = False
                        self._handle(events, True)
                    elif not waiter.gate and (self.leader is None or outer):
                        self.leader, leading = waiter, True
                    elif timeout == 0:
                        self.poll_now()
                        expired = True
                    if waiter.remaining <= 0 or expired:
                        self._leave(waiter, outer)
                        return waiter.remaining <= 0
                    if leading:
                        self._leader_asleep = True
                        self.housekeep()
                    elif not waiter.gate:
                        waiter.gate = threading.Lock()
                        waiter.gate.acquire()
                        self.urgent += 1
                left = None
                if deadline is not None:
                    left = min(max(deadline - time.monotonic(), 0), _LONGEST_WAIT)
                    expired = not left
                if waiter.gate:
                    waiter.gate.acquire(timeout=-1 if left is None else left)
                else:
                    events = self.poller.wait_eagerly(left)
        except BaseException:
            with self.lock:
                self._leave(waiter, outer)
            raise

    def close(self) -> None:
        self.closed = True
        self._doorbell.ring()
        self._rouse()

    def _leave(self, waiter: Waiter, outer: Waiter | None) -> None:
        if waiter.gate:
            waiter.gate = None
            self.urgent -= 1
        elif self.leader is waiter:
            self.leader = outer
            self._leader_asleep = False
            if outer:
                self._doorbell.ring()
            elif self.urgent or self._parked:
                self._rouse()

    def _rouse(self) -> None:
        self._parked = False
        if self._alarm.locked():
            self._alarm.release()

    def _handle(self, events: Iterable[tuple[int, int]], leading: bool) -> None:
        for fd, mask in events:
            if handler := self._handlers.get(fd):
                handler(mask)
            elif leading and fd == self._doorbell.fd:
                self._doorbell.clear()

    def _stand_by(self) -> None:
        me = self._background
        events: list[tuple[int, int]] = []
        while True:
            with self.lock:
                if self.closed:
                    return
                if self.leader is me:
                    self._leader_asleep = False
                    self._handle(events, True)
                    self.leader = None
                elif self.leader is None:
                    self._handle(self.poller.wait(0), True)
                due = self.housekeep()
                busy, self.active = self.active, False
                if self.leader is not None:
                    self._parked = not busy
                elif self.urgent or not busy:
                    self.leader = me
                    self._leader_asleep = True
                leading, parked = self.leader is me, self._parked
            timeout = None if due is None else max(due - time.monotonic(), 0)
            # Neither urgency nor parking cancels the look that activity is owed.
            if busy or self.active or not (leading or parked):
                timeout = _NAP_SECONDS
            if leading:
                events = self.poller.wait(timeout)
            else:
                self._alarm.acquire(timeout=-1 if timeout is None else timeout)
