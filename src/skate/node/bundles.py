"""The node's part in placement groups: it takes bundles' resources from tasks. It does no I/O."""

from collections.abc import Callable
from typing import Final

from skate.node.ledger import Devices
from skate.node.scheduler import Scheduler
from skate.wire.control_messages import Reserve, Reserved, Unreserve
from skate.wire.messages import Message
from skate.wire.records import Amounts
from skate.wire.shapes import bundle_resources

# How long tasks have to make way. No new one gets the same resources meanwhile.
RESERVE_SECONDS: Final = 0.1


class Bundles:
    def __init__(
        self,
        scheduler: Scheduler,
        tell_control: Callable[[Message], None],
        on_change: Callable[[str, bool], None],
    ) -> None:
        self.reserved: dict[str, dict[int, tuple[Amounts, Devices]]] = {}
        self.waiting: dict[str, tuple[Reserve, float]] = {}
        self._scheduler = scheduler
        self._tell_control = tell_control
        # Told the group, and whether it has been removed.
        self._on_change = on_change

    def on_reserve(self, request: Reserve, now: float) -> None:
        self.waiting[request.group] = (request, now + RESERVE_SECONDS)
        self._scheduler.stale = True

    def on_unreserve(self, request: Unreserve) -> None:
        ledger, bundles = self._scheduler.ledger, self.reserved.get(request.group, {})
        self.waiting.pop(request.group, None)
        for index in (gone := bundles.keys() & request.bundles):
            amounts, devices = bundles.pop(index)
            inner = bundle_resources(amounts, request.group, index)
            ledger.remove(inner)
            ledger.release(amounts, devices)
            self._charge_to_node(inner, amounts)
        if not bundles:
            self.reserved.pop(request.group, None)
        self._scheduler.stale = True
        if gone:
            self._on_change(request.group, request.removed)

    def run(self, now: float) -> None:
        """Call this before the scheduler runs, so that bundles have first pick."""
        for group, (request, deadline) in list(self.waiting.items()):
            success = self._take(request)
            if success or now >= deadline:
                del self.waiting[group]
                self._tell_control(Reserved(group, request.attempt, success))
        wanted = [amounts for r, _ in self.waiting.values() for amounts in r.bundles.values()]
        self._scheduler.withheld = {name for amounts in wanted for name, _ in amounts}

    def _charge_to_node(self, inner: Amounts, outer: Amounts) -> None:
        """What still runs in a bundle that is gone holds the node's resources until it ends."""
        ledger = self._scheduler.ledger
        names = {a: b for (a, _), (b, _) in zip(inner, outer, strict=False)}
        for lease in self._scheduler.leases.values():
            # The last resource is the bundle's own, of which everything in it takes some.
            if lease.amounts and lease.amounts[-1][0] == inner[-1][0]:
                lease.amounts = tuple((names[name], n) for name, n in lease.amounts[:-1])
                ledger.charge(lease.amounts, lease.devices)
                if lease.lending:
                    ledger.lend_cpu(lease.amounts, +1)

    def _take(self, request: Reserve) -> bool:
        ledger = self._scheduler.ledger
        taken: dict[int, tuple[Amounts, Devices]] = {}
        # Large fractions of a GPU first, or small ones could spoil every device.
        for index in sorted(request.bundles, key=lambda i: -dict(request.bundles[i]).get("GPU", 0)):
            if (devices := ledger.acquire(request.bundles[index])) is None:
                for held in taken.values():
                    ledger.release(*held)
                return False
            taken[index] = (request.bundles[index], devices)
        for index, (amounts, devices) in taken.items():
            ledger.add(bundle_resources(amounts, request.group, index), devices)
        self.reserved.setdefault(request.group, {}).update(taken)
        self._on_change(request.group, False)
        return True
