"""Starting the processes of a cluster, and reading its state from outside."""

import contextlib
import os
import pickle
from typing import NamedTuple

from skate import system
from skate.exceptions import RaySystemError
from skate.wire.connection import Connection, adopt_socket
from skate.wire.control_messages import Load
from skate.wire.messages import ConfigureControl, ConfigureNode, Launched, Message
from skate.wire.records import NodeInfo


class Daemon(NamedTuple):
    pid: int
    # Control's.
    address: str
    node: NodeInfo | None


def start_control(settings: ConfigureControl, log_path: str | None = None) -> Daemon:
    return _start(settings, log_path)


def start_node(settings: ConfigureNode, log_path: str | None = None) -> Daemon:
    return _start(settings, log_path)


def read_load(address: str) -> Load:
    from skate.wire.asking import Asker

    with Asker(address) as asker:
        return asker.load()


def spawn(
    settings: ConfigureControl | ConfigureNode, log_path: str | None, *more: Message
) -> tuple[Daemon, Connection]:
    """Start a process and send it messages. Return once it is ready, or raise its error."""
    module = "skate.node.main" if isinstance(settings, ConfigureNode) else "skate.control.main"
    settings.has_own_log = bool(log_path)
    pid, fd = system.spawn_python(module, os.environ, log_path=log_path)
    connection = Connection(adopt_socket(fd))
    try:
        for message in (settings, *more):
            connection.send(message)
        connection.flush(block=True)
        launched = connection.next_message()
        if not isinstance(launched, Launched):
            raise RaySystemError(f"{module} failed to start; see {log_path or 'its output above'}.")
        if launched.error:
            raise pickle.loads(launched.error.data)
    except BaseException:
        connection.close()
        system.kill_family(pid)
        reap(pid)
        raise
    return Daemon(pid, launched.address, launched.node), connection


def reap(pid: int) -> None:
    with contextlib.suppress(ChildProcessError):
        os.waitpid(pid, 0)


def _start(settings: ConfigureControl | ConfigureNode, log_path: str | None) -> Daemon:
    daemon, connection = spawn(settings, log_path)
    connection.close()
    return daemon
