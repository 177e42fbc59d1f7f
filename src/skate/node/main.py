"""Where a node's process begins."""

import socket

from skate.node.spawning import plain_variables, spawn_template


def main(sock: socket.socket) -> None:
    sock.set_inheritable(False)
    # The first template starts on another core while this process does its own imports.
    first_template = spawn_template(plain_variables(1))
    from skate.node.process import serve

    serve(sock, first_template)
