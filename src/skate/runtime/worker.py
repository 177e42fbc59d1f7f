"""A worker's main thread: it follows the node's orders, to run tasks or to become an actor."""

import atexit
import contextlib
import gc
import os
import pickle
import site
import sys
import time
import traceback
from collections import Counter
from typing import NoReturn

from skate import alias, system
from skate.alias.children import pass_to_children
from skate.runtime import current, fork_safety  # noqa: F401 - it registers a hook
from skate.runtime.actor_host import host_actor
from skate.runtime.core import Core
from skate.runtime.executor import Executor
from skate.runtime.output import label_output
from skate.runtime.routes import Route
from skate.runtime.task_errors import format_traceback
from skate.wire.board import map_slot
from skate.wire.connection import Connection, adopt_socket
from skate.wire.messages import (
    BecomeActor,
    Deadline,
    Fork,
    Grant,
    Leaving,
    Lend,
    Recall,
    Released,
    Retire,
    SettingUp,
    Welcome,
)
from skate.wire.packets import decode_spec
from skate.wire.polling import Poller
from skate.wire.records import Shape

_RECEIVE_NOW = system.RECEIVE_NOW


class Worker:
    def __init__(self, events: Connection, orders: Connection, slot: memoryview) -> None:
        welcome = events.next_message()
        if not isinstance(welcome, Welcome):
            os._exit(1)
        self.core = Core(events, welcome)
        current.enter(self.core)
        self.executor = current.executor = Executor(self.core)
        self.orders = orders
        self.slot = slot
        self.poller = Poller()
        self.poller.register(orders.fd, system.READABLE)
        # An actor's own name for itself, once it has one.
        self.label = ""
        self._pid = os.getpid()
        self._is_set_up = False
        self._runs: Counter[int | str] = Counter()
        self.core.on_node_gone = lambda: system.kill_family(self._pid)

    def run(self, order: Fork) -> NoReturn:
        job = self.core.job
        # The environment's own modules come first, then the driver's, then the node's.
        ours = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        start = max(
            [i + 1 for i, path in enumerate(sys.path[: len(ours)]) if path in ours], default=0
        )
        sys.path[start:start] = [path for path in job.sys_path if path not in sys.path]
        if order.site:
            site.addsitedir(order.site)
        with contextlib.suppress(OSError):
            os.chdir(order.working_dir or job.cwd)
        if job.as_ray:
            alias.install()
            pass_to_children()
        label_output(self._current_label)
        if "PYTHONBREAKPOINT" not in os.environ:
            sys.breakpointhook = _breakpoint
        if job.logging_setup:
            pickle.loads(job.logging_setup)()
        self.core.start()
        system.allow_stack_dumps(self.core.pump.thread.native_id or self._pid)
        while True:
            match self.orders.next_message():
                case Grant() as grant:
                    sock = adopt_socket(self.orders.fds.popleft())
                    self._serve_lease(grant, Route(sock, grant.line, self.poller))
                    del sock
                case BecomeActor() as role:
                    self._assume(role.spec.shape, role.devices)
                    host_actor(self, role)
                case Retire(patient):
                    self.exit(0, patient)
                case None:
                    self.exit(1)

    def exit(self, code: int, patient: bool = False) -> NoReturn:
        """End the process in good order: `atexit` handlers and finalizers run."""
        # A child that the user's code forked may fall out of that code and arrive here.
        if os.getpid() == self._pid:
            if patient:
                self._finish_own_calls()
            _run_exit_handlers()
            self.core.journal.flush()
            self.executor.functions.clear()
            gc.collect()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        os._exit(code)

    def exit_for(self, error: BaseException) -> NoReturn:
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            if self.executor.actor and not error.code and os.getpid() == self._pid:
                self.core.link.post(Leaving("called sys.exit()"))
            self.exit(error.code or 0)
        traceback.print_exception(error)
        self.exit(1)

    def _finish_own_calls(self) -> None:
        """Outlive the calls whose results others may want, and any that a finished task left."""
        core = self.core
        while True:
            with core.lock:
                awaited = list(core.refs.promised)
                if not self.executor.actor:
                    awaited += [call.returns[0] for call in core.caller.unfinished()]
            if not awaited:
                break
            core.link.post(Lend(waiting=True))
            core.wait_until_ready(awaited, len(awaited), None)
        core.journal.flush()
        # Only this process could compute these results again.
        while core.lineage.lent and not self.executor.actor:
            time.sleep(1)

    def _assume(self, shape: Shape, devices: tuple[int, ...]) -> None:
        if shape.capture or self.executor.shape.capture:
            current.enter(self.core)
        self.executor.shape = shape
        self.executor.devices = devices
        if devices and not os.environ.get("RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"):
            names = self.core.node.devices
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(names[index] for index in devices)
        if not self._is_set_up:
            self._is_set_up = True
            self._run_setup_hook()

    def _run_setup_hook(self) -> None:
        env = self.core.env
        if not env.pickled_hook and not env.setup_hook:
            return
        self.core.link.post(SettingUp(True))
        try:
            if env.pickled_hook:
                pickle.loads(env.pickled_hook)()
            else:
                import pkgutil

                pkgutil.resolve_name(env.setup_hook)()
        except BaseException as error:
            self.core.link.post(SettingUp(True, format_traceback(error)))
            self.exit(1)
        self.core.link.post(SettingUp(False))

    def _current_label(self) -> str:
        spec = self.executor.latest
        name = self.label or (self.executor.name_of(spec) if spec else "")
        call = current.call.get() or spec
        return f"{call.task or call.ticket if call else 0} {name}"

    def _serve_lease(self, grant: Grant, route: Route) -> None:
        core = self.core
        self._assume(grant.shape, grant.devices)
        core.depth = grant.depth + 1
        core.may_lend = True
        self.poller.register(route.sock, system.READABLE_BY_ONE)
        used_up = self._take_tasks(route)
        self.poller.unregister(route.sock)
        core.end_lease()
        self.executor.latest = None
        self.executor.cancelled.clear()
        core.link.post(Released(leaving=used_up))
        if used_up:
            self.exit(0, patient=True)

    def _take_tasks(self, route: Route) -> bool:
        """Run tasks until the lease ends. Say whether `max_calls` has used this worker up."""
        core, executor, orders, slot = self.core, self.executor, self.orders, self.slot
        receive, wait, find = route.sock.recv_into, self.poller.wait_eagerly, executor.function
        deadline = None
        while True:
            if not orders.received:
                for fd, _ in wait(None if deadline is None else 0):
                    if fd == orders.fd and not orders.read():
                        self.exit(1)
            while orders.received:
                if not isinstance(order := orders.received[0], Recall):
                    return False
                deadline = order.deadline
                orders.received.popleft()
            # Even when recalled, look once more: the kernel may have woken no other worker.
            try:
                size = receive(slot, 0, _RECEIVE_NOW)
            except BlockingIOError:
                if deadline is None:
                    continue
                return False
            except ConnectionError:
                return False
            if not size:
                return False
            spec = decode_spec(slot[:size])
            if spec.options and spec.options.timeout:
                core.link.post(Deadline(spec.ticket, spec.options.timeout))
            outcome = executor.run(route, spec, find)
            if os.getpid() != self._pid:
                self.exit(0)
            slot[0] = 0
            executor.answer(route, outcome)
            del outcome
            if spec.options and spec.options.max_calls:
                self._runs[spec.target] += 1
                if self._runs[spec.target] >= spec.options.max_calls:
                    return True
            # A task that lent its CPU may have taken it back from another, so ask the node again.
            if core.has_lent or (deadline is not None and time.monotonic() >= deadline):
                return False


def _breakpoint(*args: object, **kwargs: object) -> None:
    from skate.runtime.debugger import stop_here

    stop_here(sys._getframe(1))


def _run_exit_handlers() -> None:
    # Children end with their worker, so `multiprocessing` is to stop its own, not wait for them.
    if process := sys.modules.get("multiprocessing.process"):
        for child in process.active_children():
            child._config["daemon"] = True
    atexit._run_exitfuncs()


def run_worker(fds: list[int], order: Fork) -> NoReturn:
    events, orders, stdout, stderr, board = fds
    slot = map_slot(board, order.slot)
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    for fd in (stdout, stderr, board):
        os.close(fd)
    worker = Worker(Connection(adopt_socket(events)), Connection(adopt_socket(orders)), slot)
    try:
        worker.run(order)
    except BaseException as error:
        worker.exit_for(error)
