"""The fork server: a single-threaded process that has imported what workers need, and forks them.

It reaps a worker only when the node asks, so that the worker's pid cannot pass to a stranger while
the node still means to signal it.
"""

import contextlib
import gc
import importlib
import os
import signal
import socket
import sys

from skate import system
from skate.runtime.worker import run_worker
from skate.system import machine
from skate.wire.connection import Connection
from skate.wire.messages import TEMPLATE_HAS_THREADS, Fork, Forked, Reap, Reaped

# Imported once here, and not by each worker on its first call.
_FOR_EVERY_WORKER = ("skate.api.decorator", "skate.api.objects", "skate.objects.arena")
# NumPy leaves `random` for first use, and a worker could not be reseeded without it.
_ALONG_WITH = {"numpy": "numpy.random"}


def main(sock: socket.socket) -> None:
    node = Connection(sock)
    children: set[int] = set()
    tried: set[str] = set()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name in _FOR_EVERY_WORKER:
        importlib.import_module(name)
    gc.freeze()
    while message := node.next_message():
        if isinstance(message, Reap):
            children.discard(message.pid)
            _, status = os.waitpid(message.pid, 0)
            node.send(Reaped(message.pid, os.waitstatus_to_exitcode(status)))
        elif isinstance(message, Fork):
            if modules := set(message.preload) - tried:
                tried |= modules
                _preload(modules)
            forked = _fork(node, message)
            children.add(forked.pid)
            node.send(forked)
        node.flush(block=True)
    children.discard(0)
    for pid in children:
        system.kill_family(pid)
    for pid in children:
        os.waitpid(pid, 0)
    os._exit(0)


def _preload(modules: set[str]) -> None:
    for name in sorted(modules):
        # A worker that needs a broken module will report that itself.
        with contextlib.suppress(Exception):
            importlib.import_module(_ALONG_WITH.get(name, name))
    if system.thread_count() > 1:
        os._exit(TEMPLATE_HAS_THREADS)
    # Collections in a worker then leave these objects, and so their shared pages, alone.
    gc.freeze()


def _fork(node: Connection, order: Fork) -> Forked:
    fds = [node.fds.popleft() for _ in range(5)]
    try:
        pid = os.fork()
    except OSError as error:
        return Forked(order.process, 0, str(error))
    else:
        if pid == 0:
            try:
                os.setpgid(0, 0)
                node.close()
                _reseed()
                machine.volunteer_for_oom_killer()
                run_worker(fds, order)
            finally:
                os._exit(1)
        return Forked(order.process, pid)
    finally:
        for fd in fds:
            os.close(fd)


def _reseed() -> None:
    """Give this worker random streams of its own. Python's `random` does so by itself."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
