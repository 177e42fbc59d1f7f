"""Takes nodes' messages, and sends nodes what follows from them."""

import os
from collections.abc import Callable
from typing import Any

from skate.control.actors import ActorTable
from skate.wire.messages import ListNodes, Message, NodeInfo, Nodes

Send = Callable[[str, Message], None]


class Control:
    def __init__(self, send: Send) -> None:
        # Part of every id that users see, so that no two runtimes give out the same one.
        self.session = os.urandom(20)
        self.nodes: dict[str, NodeInfo] = {}
        self.send = send
        self.handlers: dict[type[Message], Callable[[str, Any], None]] = {
            ListNodes: lambda node, m: send(node, Nodes(m.request, list(self.nodes.values()))),
        }
        self.actors = ActorTable(self)

    def add_node(self, node: NodeInfo) -> None:
        self.nodes[node.id] = node

    def handle(self, node: str, message: Message) -> None:
        self.handlers[type(message)](node, message)
