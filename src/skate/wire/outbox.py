"""Messages that were sent and may have to be sent again."""

from collections import deque

from skate.wire.messages import Message


class Outbox:
    def __init__(self) -> None:
        self.unacknowledged: deque[Message] = deque()
        # How many came before those.
        self.acknowledged = 0

    @property
    def sent(self) -> int:
        return self.acknowledged + len(self.unacknowledged)

    def acknowledge(self, count: int) -> None:
        while self.acknowledged < count and self.unacknowledged:
            self.unacknowledged.popleft()
            self.acknowledged += 1
