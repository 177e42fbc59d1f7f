"""A driver's way into a runtime, and out of it."""

import contextlib
import functools
import os
import sys
from typing import Final

from skate import system
from skate.exceptions import RaySystemError
from skate.runtime import current, fork_safety, interrupts  # noqa: F401 - it registers a hook
from skate.runtime.core import Core
from skate.runtime.pump import Waiter
from skate.wire.connection import Connection, adopt_socket
from skate.wire.messages import Configure, Goodbye, Hello, Job, NodeInfo, Output, Welcome

_SHUTDOWN_SECONDS: Final = 10.0


class Driver:
    """This process as the driver of a job, on a node that it has started."""

    def __init__(self, job: Job, node: NodeInfo) -> None:
        system.allow_many_descriptors()
        self._node_pid, fd = system.spawn_python("skate.node.main", os.environ)
        connection = Connection(adopt_socket(fd))
        try:
            connection.send(Configure(node, os.getpid()))
            preload = ["numpy"] if "numpy" in sys.modules else []
            connection.send(Hello(job, os.getpid(), preload))
            connection.flush(block=True)
            welcome = connection.next_message()
            if not isinstance(welcome, Welcome):
                raise RaySystemError("The node failed to start; see its error output above.")
        except BaseException:
            connection.close()
            self._reap_node()
            raise
        self.core = current.core = Core(connection, welcome)
        self.core.link.handlers[Output] = self._on_output
        self.core.start()
        interrupts.guard_signals()

    def shut_down(self) -> None:
        """End the job and the node, and print the last of the workers' output."""
        core = self.core
        reason = RaySystemError("The runtime has been shut down.")
        gone = Waiter(core.pump, 1)

        def on_node_gone() -> None:
            core.close(reason)
            gone(None)

        try:
            with core.lock:
                core.on_node_gone = on_node_gone
                core.link.post(Goodbye())
            if not core.closed and not core.pump.block(gone, _SHUTDOWN_SECONDS):
                system.kill_family(self._node_pid)
        finally:
            core.close(reason)
            current.core = None
            interrupts.unguard_signals()
            self._reap_node()
            core.callbacks.finish(wait=False)
            core.printer.finish(wait=True)
        if os.path.exists(core.node.spill_dir):
            # The node was killed before it could do this itself.
            import shutil

            shutil.rmtree(core.node.spill_dir, ignore_errors=True)

    def _reap_node(self) -> None:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(self._node_pid, 0)

    def _on_output(self, message: Output) -> None:
        self.core.printer.send(functools.partial(_print, message))


def _print(message: Output) -> None:
    stream = sys.stderr if message.to_stderr else sys.stdout
    with contextlib.suppress(OSError, ValueError, AttributeError):  # Nobody is listening.
        encoding = getattr(stream, "encoding", None) or "utf-8"
        stream.write(message.text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
