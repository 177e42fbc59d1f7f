"""The actors of a `Pool`: starting, replacing and stopping them."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import skate
from skate.util.multiprocessing.actor import PoolActor

_remote_actor: Any = skate.remote(num_cpus=0)(PoolActor)


class _Seat:
    """A place for one actor at a time."""

    def __init__(self) -> None:
        self.actor: Any = None
        self.calls = 0
        self.last_call: Any = None  # Kept only while the next actor may have to wait for it.


class Processes:
    """A fixed number of seats. An empty one gets a new actor when it is next given a call."""

    def __init__(
        self,
        count: int,
        initializer: Callable[..., object] | None,
        initargs: Iterable[Any],
        max_calls: int | None,
        actor_options: dict[str, Any],
    ) -> None:
        self.count = count
        self.closed = False
        self._terminated = False
        self._actor_class = _remote_actor.options(**actor_options)
        self._setup = (initializer, tuple(initargs))
        self.max_calls = max_calls
        self._lock = threading.RLock()  # Callbacks submit from a thread of their own.
        self._seats = [_Seat() for _ in range(count)]
        self._turn = 0
        self._leaving: deque[tuple[Any, Any]] = deque()  # Each actor, with its call to exit.
        skate.get([self._actor_in(seat).__ray_ready__.remote() for seat in self._seats])

    def next_seats(self, count: int) -> list[int]:
        """The seats take turns."""
        with self._lock:
            first, self._turn = self._turn, self._turn + count
        return [turn % self.count for turn in range(first, first + count)]

    def call(self, seat_number: int, method: str, *args: object) -> Any:
        seat = self._seats[seat_number]
        with self._lock:
            if self._terminated:
                raise ValueError("Pool not running")
            ref = getattr(self._actor_in(seat), method).remote(*args)
            seat.calls += 1
            if seat.calls == self.max_calls:
                self._dismiss(seat)
                seat.last_call = ref
            return ref

    def close(self) -> None:
        """Have each actor exit after the calls that it has been given."""
        with self._lock:
            self.closed = True
            for seat in self._seats:
                if seat.actor is not None:
                    self._dismiss(seat)

    def terminate(self) -> None:
        with self._lock:
            self.closed = self._terminated = True
            seated = [seat.actor for seat in self._seats if seat.actor is not None]
            self._seats = [_Seat() for _ in self._seats]
            leaving, self._leaving = self._leaving, deque()
        if skate.is_initialized():  # A `with` block may end after `shutdown`.
            for actor in seated + [actor for actor, _ in leaving]:
                skate.kill(actor)

    def join(self) -> None:
        with self._lock:
            exits = [exit_call for _, exit_call in self._leaving]
        if exits:
            skate.wait(exits, num_returns=len(exits))

    def _actor_in(self, seat: _Seat) -> Any:
        if seat.actor is None:
            # Waiting for the last actor keeps the number of processes within the pool's size.
            # A finished call is left out: had it failed, it would fail this actor too.
            busy = seat.last_call is not None and not _is_ready(seat.last_call)
            seat.actor = self._actor_class.remote(*self._setup, seat.last_call if busy else None)
            seat.calls, seat.last_call = 0, None
        return seat.actor

    def _dismiss(self, seat: _Seat) -> None:
        while self._leaving and _is_ready(self._leaving[0][1]):
            self._leaving.popleft()
        self._leaving.append((seat.actor, seat.actor.__ray_terminate__.remote()))
        seat.actor = None


def _is_ready(ref: Any) -> bool:
    return bool(skate.wait([ref], timeout=0)[0])
