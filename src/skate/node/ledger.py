"""The node's account of its resources."""

from skate.wire.messages import RESOURCE_PARTS, Shape

Devices = tuple[int, ...]


class Ledger:
    def __init__(self, total: dict[str, int]) -> None:
        # Only CPU goes below zero, while tasks that lent theirs have resumed.
        self.free = dict(total)
        self._free_of_device = [RESOURCE_PARTS] * (total.get("GPU", 0) // RESOURCE_PARTS)

    def acquire(self, shape: Shape) -> Devices | None:
        """Take a shape's resources and return its GPUs, or return None if they are not free."""
        devices: Devices | None = ()
        for name, amount in shape.resources:
            if self.free.get(name, 0) < amount:
                return None
            if name == "GPU" and (devices := self._choose_devices(amount)) is None:
                return None
        assert devices is not None
        self._change(shape, devices, -1)
        return devices

    def release(self, shape: Shape, devices: Devices) -> None:
        self._change(shape, devices, +1)

    def lend_cpu(self, shape: Shape, sign: int) -> None:
        for name, amount in shape.resources:
            if name == "CPU":
                self.free[name] += sign * amount

    def _choose_devices(self, amount: int) -> Devices | None:
        # A fraction goes on the fullest device that has room, to leave whole devices free.
        share = min(amount, RESOURCE_PARTS)
        roomy = sorted((free, i) for i, free in enumerate(self._free_of_device) if free >= share)
        count = amount // share
        return tuple(index for _, index in roomy[:count]) if len(roomy) >= count else None

    def _change(self, shape: Shape, devices: Devices, sign: int) -> None:
        for name, amount in shape.resources:
            self.free[name] += sign * amount
            if name == "GPU":
                for index in devices:
                    self._free_of_device[index] += sign * amount // len(devices)
