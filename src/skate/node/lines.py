"""What the lines of tasks and of actors have in common: an owner, and news to and from it."""

from typing import TYPE_CHECKING

from skate.exceptions import RaySystemError
from skate.node.clients import Client, LineOwner
from skate.wire import messages as m
from skate.wire.packets import failure
from skate.wire.peer_messages import Replies

if TYPE_CHECKING:
    from skate.node.node import Node


class Lines:
    def __init__(self, node: "Node") -> None:
        self.owners: dict[int, LineOwner] = {}
        self._node = node
        node.handlers |= {
            m.Deliver: self._on_deliver,
            m.CloseLine: lambda _, message: self.close(message.line),
            m.Cancel: lambda _, message: self.route_to_worker(message),
            m.Consumed: lambda _, message: self.route_to_worker(message),
        }
        node.peer_handlers |= {Replies: self._on_replies, m.LineBroken: self._on_line_broken}

    def take_fd(self, client: Client, line: int) -> int | None:
        if not client.fds:
            error = RaySystemError("The node has run out of file descriptors; raise `ulimit -n`.")
            client.tell(m.LineBroken(line, failure(error)))
            return None
        client.lines.add(line)
        client.is_owner = True
        self.owners[line] = client
        return client.fds.popleft()

    def close(self, line: int) -> None:
        if isinstance(owner := self.owners.pop(line, None), Client):
            owner.lines.remove(line)
        for part in (self._node.tasks, self._node.actors):
            if line in part.lines:
                part.close(line)
        self._node.plan_tidying()

    def route_to_worker(self, message: m.Cancel | m.Consumed) -> None:
        for part in (self._node.tasks, self._node.actors):
            if message.line in part.lines:
                part.route(message)

    def _on_deliver(self, _: Client, message: m.Deliver) -> None:
        if owner := self.owners.get(message.line):
            if isinstance(owner, Client):
                self._node.objects.directory.hold(owner.process, message.gifts)
            owner.tell(message)

    def _on_replies(self, sender: int, replies: Replies) -> None:
        if replies.gifts:
            self._node.objects.receive(sender, "replied", replies.gifts)
        if isinstance(owner := self.owners.get(replies.line), Client):
            self._on_deliver(owner, m.Deliver(replies.line, replies.packets, replies.gifts, sender))
        if (line := self._node.tasks.lines.get(replies.line)) and sender in line.remotes:
            self._node.spilling.finished(line, sender, replies.finished)
        if replies.gifts:
            self._node.objects.directory.forget("replied")

    def _on_line_broken(self, _: int, message: m.LineBroken) -> None:
        if message.line in self._node.tasks.lines:
            self._node.tasks.fail(self._node.tasks.lines[message.line], message.error)
        elif message.line in self._node.actors.lines:
            self._node.actors.broken_remotely(self._node.actors.lines[message.line], message)
