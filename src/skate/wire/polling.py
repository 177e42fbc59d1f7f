"""Waiting for sockets, without going to sleep when the wait is likely to be very short."""

import os
import time
from typing import Final

from skate import system

# Waking a sleeping core takes 10 to 30 µs, several times the whole cost of a small call, and a call
# through two nodes wakes six. The spin outlasts such a call; failures make the next tries rarer.
_SPIN_SECONDS: Final = 250e-6
_LONGEST_BACKOFF: Final = 256
_MOST_EVENTS: Final = 64


class Poller:
    def __init__(self) -> None:
        self._epoll = system.Poller()
        self.register = self._epoll.register
        self.modify = self._epoll.modify
        self.unregister = self._epoll.unregister
        self.fileno = self._epoll.fileno
        self._skip = 0
        self._backoff = 0

    def wait(self, timeout: float | None = None) -> list[tuple[int, int]]:
        return self._epoll.poll(timeout, _MOST_EVENTS)

    def wait_eagerly(self, timeout: float | None = None) -> list[tuple[int, int]]:
        poll = self._epoll.poll
        if self._skip:
            self._skip -= 1
        elif events := poll(0, _MOST_EVENTS):
            return events
        elif timeout != 0:
            give_up = time.perf_counter() + _SPIN_SECONDS
            while not events and time.perf_counter() < give_up:
                # The peer may be waiting for this very core.
                os.sched_yield()
                events = poll(0, _MOST_EVENTS)
            if events and time.perf_counter() < give_up:
                self._backoff >>= 1
                return events
            self._skip = self._backoff
            self._backoff = min(2 * self._backoff + 1, _LONGEST_BACKOFF)
            if events:
                return events
        return poll(timeout, _MOST_EVENTS)
