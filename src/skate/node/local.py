"""The process that a local `init()` starts: control and one node, until the driver has gone."""

import gc
import os
import signal
import socket
import sys
from collections import deque

from skate import system
from skate.control.control import Control
from skate.node.node import Node
from skate.node.templates import Template
from skate.wire.connection import Connection
from skate.wire.loop import Loop
from skate.wire.messages import Configure, Hello, Message


def serve(sock: socket.socket, first_template: tuple[int, int]) -> None:
    driver = Connection(sock)
    configure, hello = driver.next_message(), driver.next_message()
    if not isinstance(configure, Configure) or not isinstance(hello, Hello):
        return
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    loop = Loop()
    to_control: deque[Message] = deque()
    to_node: deque[Message] = deque()
    control = Control(lambda _, message: to_node.append(message))
    control.add_node(configure.node)
    node = Node(loop, configure.node, control.session, to_control.append)
    node.pool.add_template(Template((), 1, first_template))
    try:
        # Not the socket's end, which a forked child of the driver may hold off.
        loop.watch(system.watch_exit(configure.parent_pid), sys.exit)
        node.admit_driver(driver, hello)
        gc.freeze()
        while node.jobs or any(worker.pid for worker in node.pool.workers.values()):
            while to_control or to_node:
                while to_control:
                    control.handle(configure.node.id, to_control.popleft())
                while to_node:
                    node.from_control(to_node.popleft())
            busy = node.work()
            loop.turn(wait=not busy and not to_control)
        driver.flush(block=True)
    finally:
        node.pool.close()
        node.objects.store.remove_files()
    os._exit(0)
