"""This process's conversation with its node."""

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from skate.runtime.pump import Waiter
from skate.wire.connection import Connection, InboxWriter
from skate.wire.messages import Answer, Message, Request

if TYPE_CHECKING:
    from skate.runtime.core import Core

_A = TypeVar("_A", bound=Answer)


class Link:
    def __init__(self, core: "Core", connection: Connection, inbox: InboxWriter) -> None:
        self.handlers: dict[type[Message], Callable[[Any], None]] = {}
        self._core = core
        self._connection = connection
        self._inbox = inbox
        self._asking: dict[int, Waiter] = {}
        self._answers: dict[int, Answer] = {}
        core.pump.watch(connection.fd, self._on_readable)

    def post(self, *messages: Message, fds: Sequence[int] = ()) -> None:
        """Send messages, after any news about which objects this process holds."""
        core = self._core
        with core.lock:
            news = core.refs.take_news()
            news += messages
            if news and not core.closed:
                # The end of the other socket reports a dead node.
                with contextlib.suppress(ConnectionError):
                    self._inbox.post(news, fds)

    def ask(self, expect: type[_A], kind: Callable[..., Request], *fields: object) -> _A:
        """Send a request, and block for its answer."""
        core = self._core
        request = core.next_id()
        waiter = Waiter(core.pump, 1)
        try:
            with core.lock:
                core.check_open()
                self._asking[request] = waiter
                self.post(kind(request, *fields))
            core.pump.block(waiter, None)
        finally:
            self._asking.pop(request, None)
            answer = self._answers.pop(request, None)
        if answer is None:
            core.check_open()
        assert isinstance(answer, expect)
        return answer

    def close(self) -> None:
        self._core.pump.unwatch(self._connection.fd)
        self.close_sockets()
        for waiter in list(self._asking.values()):
            waiter(None)

    def close_sockets(self) -> None:
        self._connection.close()
        self._inbox.sock.close()

    def deliver_received(self) -> None:
        received = self._connection.received
        while received:
            message = received.popleft()
            if not isinstance(message, Answer):
                self.handlers[type(message)](message)
            elif waiter := self._asking.pop(message.request, None):
                self._answers[message.request] = message
                waiter(None)

    def _on_readable(self, _: int) -> None:
        still_open = self._connection.read()
        self.deliver_received()
        if not still_open:
            self._core.node_gone()
