"""The node's account of its resources, those of its placement groups' bundles included."""

from skate.wire.records import RESOURCE_PARTS, Amounts
from skate.wire.shapes import fits, is_kind

Devices = tuple[int, ...]


class Ledger:
    def __init__(self, total: dict[str, int]) -> None:
        self.total: dict[str, int] = {}
        # Only CPU goes below zero, while tasks that lent theirs have resumed.
        self.free: dict[str, int] = {}
        # For each resource that stands for GPUs, how much of each device is free.
        self._devices: dict[str, dict[int, int]] = {}
        self.add(tuple(total.items()), tuple(range(total.get("GPU", 0) // RESOURCE_PARTS)))

    def add(self, amounts: Amounts, devices: Devices) -> None:
        for name, amount in amounts:
            self.total[name] = self.free[name] = amount
            if devices and is_kind(name, "GPU"):
                self._devices[name] = dict.fromkeys(devices, amount // len(devices))

    def remove(self, amounts: Amounts) -> None:
        for name, _ in amounts:
            del self.total[name], self.free[name]
            self._devices.pop(name, None)

    def acquire(self, amounts: Amounts) -> Devices | None:
        """Take resources and return their GPUs, or return None if they are not free."""
        if not fits(amounts, self.free):
            return None
        devices: Devices = ()
        for name, amount in amounts:
            if name in self._devices and not (devices := self._choose_devices(name, amount)):
                return None
        self.charge(amounts, devices)
        return devices

    def charge(self, amounts: Amounts, devices: Devices) -> None:
        self._change(amounts, devices, -1)

    def release(self, amounts: Amounts, devices: Devices) -> None:
        self._change(amounts, devices, +1)

    def lend_cpu(self, amounts: Amounts, sign: int) -> None:
        self._change(tuple(item for item in amounts if is_kind(item[0], "CPU")), (), sign)

    def gpu_room(self, without: list[tuple[Amounts, Devices]]) -> int:
        """Return the most GPU that one request could have if these holders were gone."""
        free = dict(self._devices.get("GPU", {}))
        for amounts, devices in without:
            for index in devices:
                free[index] += dict(amounts).get("GPU", 0) // len(devices)
        whole = sum(left for left in free.values() if left == RESOURCE_PARTS)
        return whole or max(free.values(), default=0)

    def _choose_devices(self, name: str, amount: int) -> Devices:
        # A fraction goes on the fullest device that has room, to leave whole devices free.
        share = min(amount, RESOURCE_PARTS)
        roomy = sorted(
            (free, index) for index, free in self._devices[name].items() if free >= share
        )
        count = amount // share
        return tuple(index for _, index in roomy[:count]) if len(roomy) >= count else ()

    def _change(self, amounts: Amounts, devices: Devices, sign: int) -> None:
        for name, amount in amounts:
            if name in self.free:
                self.free[name] += sign * amount
            if name in self._devices:
                for index in devices:
                    self._devices[name][index] += sign * amount // len(devices)
