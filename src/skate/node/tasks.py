"""The node's part in tasks: it leases workers to lines, and never sees a task itself."""

import os
import time
from typing import TYPE_CHECKING

from skate import system
from skate.exceptions import RayError, TaskUnschedulableError
from skate.node.clients import Client, Worker
from skate.node.pool import kind_for
from skate.node.scheduler import Claim, Lease
from skate.wire.messages import (
    AttemptLost,
    Cancel,
    Demand,
    Grant,
    LineBroken,
    OpenTaskLine,
    Released,
)
from skate.wire.packets import failure
from skate.wire.shapes import explain_infeasible, is_feasible

if TYPE_CHECKING:
    from skate.node.node import Node


class TaskLine:
    __slots__ = ("claim", "fd", "feasible", "owner")

    def __init__(self, owner: Client, fd: int, claim: Claim, feasible: bool) -> None:
        self.owner = owner
        self.fd = fd
        self.claim = claim
        self.feasible = feasible


class Tasks:
    def __init__(self, node: "Node") -> None:
        self.lines: dict[int, TaskLine] = {}
        self._node = node
        node.handlers |= {
            OpenTaskLine: self._on_open,
            Demand: self._on_demand,
            Released: self._on_released,
        }

    def has_work(self, claim: Claim) -> bool:
        return system.has_unread(self.lines[claim.id].fd)

    def grant(self, lease: Lease, worker: Worker) -> None:
        claim = lease.claim
        order = Grant(claim.id, claim.depth, claim.shape.resources, lease.devices)
        self._node.loop.send(worker.orders, order, [os.dup(self.lines[claim.id].fd)])

    def running(self, line_id: int, ticket: int) -> Worker | None:
        """Find the worker that has taken a ticket."""
        node = self._node
        for process in self.lines[line_id].claim.leases:
            worker = node.pool.workers[process]
            if node.board.is_busy(worker.slot) and node.board.last_ticket(worker.slot) == ticket:
                return worker
        return None

    def cancel(self, message: Cancel) -> None:
        if worker := self.running(message.line, message.ticket):
            if message.force:
                self._node.pool.kill(worker)
            else:
                self._node.loop.send(worker.events, message)

    def close(self, line_id: int) -> None:
        """Forget a line. Any task of it that still runs has lost its owner, and is stopped."""
        node, line = self._node, self.lines.pop(line_id)
        os.close(line.fd)
        node.scheduler.withdraw(line.claim)
        for process in line.claim.leases:
            if node.board.is_busy(node.pool.workers[process].slot):
                node.pool.kill(node.pool.workers[process])

    def fail(self, line_id: int, error: RayError) -> None:
        self._node.loop.send(self.lines[line_id].owner.events, LineBroken(line_id, failure(error)))
        self._node.scheduler.withdraw(self.lines[line_id].claim)

    def worker_died(self, worker: Worker, lease: Lease, reason: str) -> None:
        if line := self.lines.get(lease.claim.id):
            ticket = self._node.board.last_ticket(worker.slot)
            self._node.loop.send(line.owner.events, AttemptLost(lease.claim.id, ticket, reason))

    def _on_open(self, client: Client, message: OpenTaskLine) -> None:
        node, shape = self._node, message.shape
        if (fd := node.take_line_fd(client, message.line)) is None:
            return
        claim = Claim(message.line, shape, kind_for(client.job.id, shape), is_actor=False)
        line = self.lines[message.line] = TaskLine(client, fd, claim, is_feasible(shape, node.info))
        if not line.feasible:
            text = explain_infeasible("a task", shape, [node.info])
            if shape.must_exist:
                self.fail(message.line, TaskUnschedulableError(text))
            else:
                node.notify(client.job.id, f"{text} It will wait.")

    def _on_demand(self, client: Client, message: Demand) -> None:
        line = self.lines.get(message.line)
        if line and line.feasible:
            self._node.scheduler.demand(
                line.claim, message.workers, message.depth, time.monotonic()
            )

    def _on_released(self, worker: Worker, message: Released) -> None:
        self._node.scheduler.release(worker.process, time.monotonic())
        worker.retiring |= message.leaving
        self._node.pool.put_back(worker)
