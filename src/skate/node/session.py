"""A node's conversation with control, which outlasts connections and control's restarts. No I/O."""

from collections.abc import Callable
from typing import Final, TypeGuard

from skate.wire.control_messages import Ack, CreateActor, TaskRows
from skate.wire.messages import Answer, Message, Request
from skate.wire.outbox import Outbox

# While control is away, the task table goes without updates once this many messages wait.
_MOST_HELD_BACK: Final = 1000


def _gets_answer(message: Message) -> TypeGuard[Request]:
    if type(message) is CreateActor:
        return bool(message.spec.name)
    return isinstance(message, Request)


class ControlSession:
    def __init__(self) -> None:
        self.outbox = Outbox()
        self.transmit: Callable[[Message], None] | None = None
        self._unanswered: dict[int, Request] = {}

    def send(self, message: Message) -> None:
        """Send a message at least once."""
        waiting = self.outbox.unacknowledged
        if not self.transmit and len(waiting) > _MOST_HELD_BACK and type(message) is TaskRows:
            return
        waiting.append(message)
        if _gets_answer(message):
            self._unanswered[message.request] = message
        self.send_if_connected(message)

    def send_if_connected(self, message: Message) -> None:
        if self.transmit:
            self.transmit(message)

    def connect(self, transmit: Callable[[Message], None]) -> None:
        self.transmit = transmit
        unacknowledged = self.outbox.unacknowledged
        resent = {message.request for message in unacknowledged if isinstance(message, Request)}
        for message in [m for id, m in self._unanswered.items() if id not in resent]:
            transmit(message)
        for waiting in unacknowledged:
            # An answer shows that a request has had its effect, which it must not have again.
            if not _gets_answer(waiting) or waiting.request in self._unanswered:
                transmit(waiting)

    def is_news(self, message: Message) -> bool:
        """Take note of a message from control, and say whether the node should act on it."""
        if isinstance(message, Ack):
            self.outbox.acknowledge(message.count)
            return False
        return not isinstance(message, Answer) or bool(self._unanswered.pop(message.request, None))
