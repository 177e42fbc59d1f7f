"""Serves readers, which are neither nodes nor jobs, and have negative numbers."""

import contextlib
import itertools
import logging
import os
import socket
from collections.abc import Callable

from skate import system
from skate.control.control import Control
from skate.wire.connection import Connection
from skate.wire.control_messages import ControlRequest, StartJob
from skate.wire.loop import Loop
from skate.wire.messages import Message


def may_ask(message: Message) -> bool:
    return isinstance(message, ControlRequest) and not isinstance(message, StartJob)


def serve_locally(loop: Loop, control: Control) -> Callable[[int, Message], None]:
    """Let this user's other processes read a cluster of one. Return how to send to a reader."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(system.reader_address(os.getpid()))
    listener.listen()
    listener.setblocking(False)
    connections: dict[int, Connection] = {}
    numbers = itertools.count(-1, -1)

    def accept() -> None:
        from skate.wire.tcp import TcpConnection

        with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:
            sock = on_failure.enter_context(listener.accept()[0])
            system.peer_process(sock)
            on_failure.pop_all()
            number = next(numbers)
            connections[number] = TcpConnection(sock)

            def on_message(message: Message) -> None:
                try:
                    if may_ask(message):
                        control.handle(number, message)
                except Exception:
                    # The program that is being looked at goes on, whatever it was asked.
                    logging.getLogger("skate").exception("Dropped a connection")
                    loop.close(connections[number])
                    on_end()

            def on_end() -> None:
                del connections[number]
                control.tasks.reader_left(number)

            loop.receive(connections[number], on_message, on_end)

    def send(number: int, message: Message) -> None:
        if connection := connections.get(number):
            loop.send(connection, message)

    loop.watch(listener.fileno(), accept)
    return send
