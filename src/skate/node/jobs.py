"""The jobs that this node knows: its own drivers, their comings and goings, and what they print."""

import contextlib
import functools
import os
import socket
from typing import TYPE_CHECKING, Final

from skate import system
from skate.node.clients import Client
from skate.node.output import OutputPipe
from skate.wire.connection import Connection
from skate.wire.control_messages import JobEnded, JobSeen, JobStarted, Notice, StartJob
from skate.wire.messages import Goodbye, Hello, Message, Output
from skate.wire.packets import node_of
from skate.wire.records import Job

if TYPE_CHECKING:
    from skate.node.node import Node

# Workers' output is left in their pipes while this much waits for a slow driver.
_OUTPUT_BACKLOG: Final = 16 << 20
# A driver that leaves waits at most this long for other nodes' last output.
_FAREWELL_SECONDS: Final = 1.0


class Jobs:
    def __init__(self, node: "Node") -> None:
        self.known: dict[int, Job] = {}
        self.drivers: dict[int, Client] = {}
        # How many more drivers wait for control to start their jobs.
        self.arriving = 0
        self.ended: set[int] = set()
        self._node = node
        self._loop = node.loop
        self._notices: set[tuple[int, str]] = set()
        self._paused_pipes: set[OutputPipe] = set()
        node.handlers[Goodbye] = self._on_goodbye
        node.peer_handlers[Output] = lambda _, output: self._print_here(output)
        node.control_handlers |= {JobEnded: self._on_ended, Notice: self._on_notice}

    def learn(self, job: Job) -> Job:
        if job.id not in self.known:
            self._node.control.send_if_connected(JobSeen(job.id))
        return self.known.setdefault(job.id, job)

    def listen(self) -> None:
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(system.local_address(self._node.info.id))
        listener.listen(1024)
        listener.setblocking(False)
        self._loop.watch(listener.fileno(), functools.partial(self._accept, listener))

    def admit(self, connection: Connection, pid: int) -> None:
        def on_hello(hello: Message) -> None:
            self._loop.unwatch(connection.fd)
            assert isinstance(hello, Hello)
            self.arriving += 1
            self._node.draining.refuse("has a driver")
            hello.job.driver = self._node.new_process_number()
            welcome = functools.partial(self._welcome, connection, pid, hello)
            facts = (hello.job, pid, hello.entrypoint, hello.submission_id)
            self._node.ask_control(JobStarted, welcome, StartJob, *facts)

        self._loop.receive(connection, on_hello, lambda: None)

    def forget_unused(self) -> None:
        node = self._node
        in_use = {worker.job.id for worker in node.pool.workers.values()}
        in_use |= {hosted.spec.job.id for hosted in node.hosting.actors.values()}
        in_use |= {owner.job.id for owner in node.lines.owners.values()}
        for job in self.ended - in_use:
            self.ended.remove(job)
            self.known.pop(job, None)
            self._notices = {notice for notice in self._notices if notice[0] != job}

    # ---- Output

    def print(self, job: Job, output: Output) -> None:
        if job.log_to_driver:
            self._send_output(job, output)

    def notify(self, job: Job, text: str) -> None:
        if (job.id, text) not in self._notices:
            self._notices.add((job.id, text))
            self._send_output(job, Output(f"skate: {text}\n", True))

    def watch_output(self, job: Job, pipe: OutputPipe) -> None:
        def read() -> None:
            driver = self.drivers.get(job.id)
            if driver and driver.events.unsent_bytes > _OUTPUT_BACKLOG:
                self._loop.unwatch(pipe.fd)
                self._paused_pipes.add(pipe)
                self._loop.call_later(0.05, resume)
            elif pipe.read() is False:
                self._loop.unwatch(pipe.fd)

        def resume() -> None:
            if pipe in self._paused_pipes:
                self._paused_pipes.remove(pipe)
                self._loop.watch(pipe.fd, read)

        self._loop.watch(pipe.fd, read)

    def unwatch_output(self, pipe: OutputPipe) -> None:
        self._paused_pipes.discard(pipe)
        self._loop.unwatch(pipe.fd)

    def _send_output(self, job: Job, output: Output) -> None:
        output.job = job.id
        if node_of(job.driver) == self._node.info.number:
            self._print_here(output)
        else:
            self._node.peers.send(node_of(job.driver), output)

    def _print_here(self, output: Output) -> None:
        if driver := self.drivers.get(output.job):
            driver.tell(output)

    def _on_notice(self, notice: Notice) -> None:
        if job := self.known.get(notice.job):
            self.notify(job, notice.text)

    # ---- Drivers

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:
            sock = on_failure.enter_context(listener.accept()[0])
            pid = system.peer_process(sock)
            sock.setblocking(True)
            self.admit(Connection(sock), pid)
            on_failure.pop_all()

    def _welcome(self, connection: Connection, pid: int, hello: Hello, started: JobStarted) -> None:
        node, job = self._node, hello.job
        job.id = started.job
        self.arriving -= 1
        driver = self.drivers[job.id] = Client(self._loop, job.driver, self.learn(job), connection)
        driver.pid = pid
        try:
            node.welcome(driver, job.env, node.welcome_fds())
            pidfd = system.watch_exit(pid)
        except OSError:
            self._dismiss(driver)
            return

        def on_exit() -> None:
            self._loop.unwatch(pidfd)
            os.close(pidfd)
            self._dismiss(driver)

        self._loop.watch(pidfd, on_exit)

    def _on_goodbye(self, driver: Client, _: Goodbye) -> None:
        node = self._node
        if not node.address:
            node.wind_down()
            return
        dismiss = functools.partial(self._dismiss, driver)
        self._loop.call_later(_FAREWELL_SECONDS, dismiss)
        node.peers.sync(node.peers.in_touch(), lambda: self._loop.call_later(0.001, dismiss))

    def _dismiss(self, driver: Client) -> None:
        if self.drivers.pop(driver.job.id, None):
            self._loop.flush()
            self._node.client_gone(driver, "ended its job")
            self._node.control.send(JobEnded(driver.job.id))

    def _on_ended(self, message: JobEnded) -> None:
        node = self._node
        if message.job in self.known:
            self.ended.add(message.job)
            node.objects.directory.forget(("job", message.job))
            node.pool.retire_idle_of(message.job)
            node.plan_tidying()
