"""Carries a local caller's line to another node, where a `Proxy` stands in for the caller."""

import socket
from collections.abc import Container
from typing import TYPE_CHECKING, Final

from skate import system
from skate.wire.packets import PACKET_LIMIT, decode_spec
from skate.wire.peer_messages import Calls

if TYPE_CHECKING:
    from skate.node.node import Node

_BATCH_BYTES: Final = 1 << 20
_buffer = memoryview(bytearray(PACKET_LIMIT))


def forward(
    node: "Node",
    sock: socket.socket,
    line: int,
    to: int,
    most: int,
    depth: int = 0,
    skip: Container[int] = (),
) -> list[int]:
    """Take up to `most` calls off a line, send them to a node, and return their tickets."""
    calls, size = Calls(line, [], [], {}, depth), 0
    known = node.objects.directory.entries
    while len(calls.tickets) < most and size < _BATCH_BYTES:
        try:
            length = sock.recv_into(_buffer, 0, system.RECEIVE_NOW)
        except BlockingIOError:
            break
        except ConnectionResetError:
            continue
        if not length:
            node.loop.unwatch(sock.fileno())
            break
        size += length
        spec = decode_spec(packet := bytes(_buffer[:length]))
        if spec.ticket in skip:
            continue
        calls.tickets.append(spec.ticket)
        calls.packets.append(packet)
        ids, function = spec.children, spec.target if isinstance(spec.target, int) else 0
        if (function and function not in known) or (ids and not all(id in known for id in ids)):
            node.catch_up_on_shares()
        if function:
            node.objects.send_function(to, function)
        if ids:
            calls.gifts[spec.ticket] = ids
            node.objects.give(to, ids)
    if calls.tickets:
        node.peers.send(to, calls)
    return calls.tickets
