"""Decides who gets a worker and resources. It has no sockets, clocks or threads.

A *claim* is a line of tasks that could use `wanted` workers, or an actor that needs one. A *lease*
gives a claim one worker with one share of resources. A task lease lasts, busy or idle, until some
other claim is short of what it holds; then it is recalled, and granted again only after the worker
has let go. The deepest claim goes first, so that recursion needs workers in proportion to its depth
and not its width; claims of one depth share evenly.
"""

import heapq
import math
from collections import Counter
from collections.abc import Hashable
from typing import Final, Protocol

from skate.node.ledger import Devices, Ledger
from skate.wire.messages import Shape

# Under contention a busy lease lasts this long, which keeps the cost of switching to a few percent.
SLICE_SECONDS: Final = 0.003
# A claim that has had no worker at all for this long goes before deeper ones.
STARVED_SECONDS: Final = 0.2


class Claim:
    __slots__ = ("depth", "id", "is_actor", "kind", "leases", "served_at", "shape", "wanted")

    def __init__(self, id: int, shape: Shape, kind: Hashable, is_actor: bool) -> None:
        self.id = id
        self.shape = shape
        # Which workers can serve it.
        self.kind = kind
        self.is_actor = is_actor
        self.wanted = 0
        self.depth = 0
        self.served_at = 0.0
        self.leases: dict[int, Lease] = {}


class Lease:
    __slots__ = ("claim", "deadline", "devices", "granted_at", "lending", "worker")

    def __init__(self, claim: Claim, worker: int, devices: Devices, now: float) -> None:
        self.claim = claim
        self.worker = worker
        self.devices = devices
        self.granted_at = now
        self.lending = False
        # Set once recalled; infinite if the worker may stay for as long as it finds work.
        self.deadline: float | None = None


class Surroundings(Protocol):
    """What the scheduler asks of the node, and has it do."""

    def has_work(self, claim: Claim) -> bool: ...
    def take_worker(self, claim: Claim, devices: Devices) -> int | None: ...
    def need_workers(self, counts: Counter[Hashable]) -> None: ...
    def grant(self, lease: Lease) -> None: ...
    def recall(self, lease: Lease, deadline: float) -> None: ...
    def covered(self, claim: Claim) -> None: ...


class Scheduler:
    def __init__(self, ledger: Ledger, node: Surroundings, start_limit: int) -> None:
        self.ledger = ledger
        self.leases: dict[int, Lease] = {}
        # Something has changed since the last run.
        self.stale = False
        self._node = node
        self.start_limit = start_limit
        self._hungry: dict[int, Claim] = {}
        self._task_leases: dict[int, Lease] = {}

    def demand(self, claim: Claim, workers: int, depth: int, now: float) -> None:
        if claim.id not in self._hungry:
            claim.served_at = now
        claim.wanted, claim.depth = workers, depth
        self._hungry[claim.id] = claim
        self.stale = True

    def withdraw(self, claim: Claim) -> None:
        """Grant no more to a claim, and take back its leases."""
        claim.wanted = 0
        self._hungry.pop(claim.id, None)
        if not claim.is_actor:
            for lease in claim.leases.values():
                self._recall(lease, 0.0)

    def release(self, worker: int, now: float) -> Lease | None:
        if worker not in self.leases:
            return None
        self.lend(worker, False)
        lease = self.leases.pop(worker)
        self._task_leases.pop(worker, None)
        claim = lease.claim
        del claim.leases[worker]
        self.ledger.release(claim.shape, lease.devices)
        if claim.wanted and not claim.is_actor:
            # It has just had its turn.
            claim.served_at = now
            self._hungry[claim.id] = claim
        self.stale = True
        return lease

    def lend(self, worker: int, lending: bool) -> None:
        lease = self.leases.get(worker)
        if lease and lease.lending != lending:
            lease.lending = lending
            self.ledger.lend_cpu(lease.claim.shape, +1 if lending else -1)
            self.stale = True

    def waiting_for(self, kind: Hashable) -> list[Claim]:
        return [c for c in self._hungry.values() if c.kind == kind and c.wanted > len(c.leases)]

    def recall_idle(self) -> None:
        for lease in self._task_leases.values():
            self._recall(lease, math.inf)

    def run(self, now: float) -> None:
        self.stale = False
        queue = [self._rank(claim, 0, now) for claim in self._claims_with_work()]
        heapq.heapify(queue)
        starving: list[Claim] = []
        # Shares set aside for workers that have yet to start, so that no lesser claim takes them.
        # They are not bound to those workers: whichever suitable one is free first gets the lease.
        set_aside: list[tuple[Shape, Devices]] = []
        needed: Counter[Hashable] = Counter()
        while queue:
            *_, promised, claim = heapq.heappop(queue)
            devices = self.ledger.acquire(claim.shape)
            if devices is None:
                starving.append(claim)
                continue
            worker = self._node.take_worker(claim, devices)
            if worker is None:
                set_aside.append((claim.shape, devices))
                needed[claim.kind] += 1
                promised += 1
                if needed[claim.kind] >= self.start_limit:
                    continue
            else:
                self._grant(claim, worker, devices, now)
            if claim.wanted > len(claim.leases) + promised:
                heapq.heappush(queue, self._rank(claim, promised, now))
        for shape, devices in set_aside:
            self.ledger.release(shape, devices)
        if needed:
            self._node.need_workers(needed)
        overdrawn = self.ledger.free.get("CPU", 0) < 0
        if starving or overdrawn:
            self._make_room(starving, overdrawn)

    def _claims_with_work(self) -> list[Claim]:
        for claim in list(self._hungry.values()):
            if claim.wanted <= len(claim.leases):
                del self._hungry[claim.id]
            elif not claim.is_actor and not self._node.has_work(claim):
                del self._hungry[claim.id]
                claim.wanted = len(claim.leases)
                self._node.covered(claim)
        return list(self._hungry.values())

    @staticmethod
    def _rank(claim: Claim, promised: int, now: float) -> tuple[float, int, float, int, int, Claim]:
        held = len(claim.leases) + promised
        starved = not held and now - claim.served_at > STARVED_SECONDS
        urgency = -math.inf if starved else -claim.depth
        return urgency, held, claim.served_at, claim.id, promised, claim

    def _grant(self, claim: Claim, worker: int, devices: Devices, now: float) -> None:
        lease = self.leases[worker] = claim.leases[worker] = Lease(claim, worker, devices, now)
        if not claim.is_actor:
            self._task_leases[worker] = lease
        claim.served_at = now
        self._node.grant(lease)

    def _make_room(self, starving: list[Claim], overdrawn: bool) -> None:
        for lease in self._task_leases.values():
            if lease.deadline is not None and lease.deadline < math.inf:
                continue
            held = {name for name, _ in lease.claim.shape.resources}
            if lease.lending:
                held.discard("CPU")
            rivals = [
                claim
                for claim in starving
                if claim is not lease.claim and any(n in held for n, _ in claim.shape.resources)
            ]
            outranked = any(c.depth >= lease.claim.depth or not c.leases for c in rivals)
            if outranked or (overdrawn and "CPU" in held):
                self._recall(lease, lease.granted_at + SLICE_SECONDS)
            elif rivals:
                self._recall(lease, math.inf)

    def _recall(self, lease: Lease, deadline: float) -> None:
        if lease.deadline is None or deadline < lease.deadline:
            lease.deadline = deadline
            self._node.recall(lease, deadline)
