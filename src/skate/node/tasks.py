"""The node's part in tasks: it leases workers to lines, and does not see the tasks they take."""

import os
import socket
import time
from typing import TYPE_CHECKING

from skate.exceptions import TaskPlacementGroupRemoved
from skate.node.clients import Client, LineOwner, Worker
from skate.node.pool import kind_for
from skate.node.scheduler import Claim, Lease
from skate.wire import messages as m
from skate.wire.connection import adopt_socket
from skate.wire.packets import Packed, failure
from skate.wire.records import Shape
from skate.wire.shapes import selects, ways_to_run

if TYPE_CHECKING:
    from skate.node.node import Node
    from skate.node.spilling import Remote


class TaskLine:
    __slots__ = ("claim", "owner", "remotes", "sock", "tasks")

    def __init__(self, owner: LineOwner, sock: socket.socket, claim: Claim) -> None:
        self.owner = owner
        self.sock = sock
        self.claim = claim
        self.remotes: dict[int, Remote] = {}
        # How many are unanswered, as the owner last said.
        self.tasks = 0


class Tasks:
    def __init__(self, node: "Node") -> None:
        self.lines: dict[int, TaskLine] = {}
        self._node = node
        node.handlers |= {
            m.OpenTaskLine: self._on_open,
            m.Demand: self._on_demand,
            m.Backlog: self._on_backlog,
            m.Released: self._on_released,
        }

    def open(self, owner: LineOwner, id: int, shape: Shape, sock: socket.socket) -> None:
        claim = Claim(id, shape, kind_for(owner.job.id, shape), is_actor=False)
        self._work_out_options(claim)
        self.lines[id] = TaskLine(owner, sock, claim)

    def grant(self, lease: Lease, worker: Worker) -> None:
        claim = lease.claim
        order = m.Grant(claim.id, claim.depth, claim.shape, lease.devices)
        try:
            self._node.loop.send(worker.orders, order, [os.dup(self.lines[claim.id].sock.fileno())])
        except OSError:
            # Out of descriptors, and this frees some.
            self._node.pool.kill(worker)

    def route(self, message: m.Cancel | m.Consumed) -> None:
        """Pass a message on to the worker that has taken its ticket."""
        node, line = self._node, self.lines[message.line]
        if number := node.spilling.node_with(line, message.ticket):
            node.peers.send(number, message)
        for worker in self._busy(line):
            if node.board.last_ticket(worker.slot) == message.ticket:
                if isinstance(message, m.Cancel) and message.force:
                    node.pool.kill(worker)
                else:
                    worker.tell(message)

    def close(self, id: int) -> None:
        """Forget a line. Any task of it that still runs has lost its owner, and is stopped."""
        line = self.lines.pop(id)
        self._node.scheduler.withdraw(line.claim)
        self._node.spilling.close(line)
        line.sock.close()
        for worker in self._busy(line):
            self._node.pool.kill(worker)

    def fail(self, line: TaskLine, error: Packed) -> None:
        line.owner.tell(m.LineBroken(line.claim.id, error))
        line.claim.options = []
        self._node.scheduler.withdraw(line.claim)

    def worker_died(self, worker: Worker, lease: Lease, reason: str) -> None:
        if line := self.lines.get(lease.claim.id):
            ticket = self._node.board.last_ticket(worker.slot)
            cause = worker.fate[0] if worker.fate else m.Cause.CRASH
            if worker.fated_ticket not in (0, ticket):
                cause = m.Cause.CRASH
            line.owner.tell(m.AttemptLost(lease.claim.id, ticket, reason, cause))

    def group_changed(self, group: str, removed: bool) -> None:
        for line in [line for line in self.lines.values() if line.claim.shape.group == group]:
            if removed:
                text = "The placement group of this task has been removed."
                self.fail(line, failure(TaskPlacementGroupRemoved(text)))
            else:
                self._work_out_options(line.claim)
                self._node.scheduler.recall_from(line.claim)
                self._node.scheduler.reconsider(line.claim)

    def _work_out_options(self, claim: Claim) -> None:
        """A proxy's tasks are meant for this node. A client's may prefer, or need, another."""
        node, shape = self._node, claim.shape
        elsewhere_first = (
            shape.near
            or (shape.spread and node.address)
            or (shape.selectors and not selects(shape.selectors[0], node.info))
        )
        ways = ways_to_run(shape, node.scheduler.ledger.total, node.bundles.reserved)
        claim.options = [] if claim.id > 0 and elsewhere_first else list(ways.values())

    def _busy(self, line: TaskLine) -> list[Worker]:
        workers = [self._node.pool.workers[process] for process in line.claim.leases]
        return [worker for worker in workers if self._node.board.is_busy(worker.slot)]

    def _on_open(self, client: Client, message: m.OpenTaskLine) -> None:
        if (fd := self._node.lines.take_fd(client, message.line)) is not None:
            self.open(client, message.line, message.shape, adopt_socket(fd))

    def _on_demand(self, _: Client, message: m.Demand) -> None:
        if line := self.lines.get(message.line):
            line.tasks = message.tasks
            self._node.scheduler.demand(
                line.claim, message.workers, message.depth, time.monotonic()
            )

    def _on_backlog(self, _: Client, message: m.Backlog) -> None:
        for id in message.tasks.keys() & self.lines.keys():
            self.lines[id].tasks = message.tasks[id]

    def _on_released(self, worker: Worker, message: m.Released) -> None:
        self._node.scheduler.release(worker.process, time.monotonic())
        worker.retiring |= message.leaving
        self._node.pool.put_back(worker)
