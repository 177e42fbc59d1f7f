"""Joins the node's parts to each other, to its clients, to other nodes and to control."""

import functools
import itertools
import os
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Final, TypeVar

from skate import system
from skate.node.actors import Actors
from skate.node.bundles import RESERVE_SECONDS, Bundles
from skate.node.clients import Client, Worker
from skate.node.dispatch import Dispatch
from skate.node.draining import Draining
from skate.node.environments import Environments
from skate.node.hosting import Hosting
from skate.node.inspection import Inspection
from skate.node.jobs import Jobs
from skate.node.ledger import Ledger
from skate.node.lines import Lines
from skate.node.logs import Logs
from skate.node.metrics import Metrics
from skate.node.objects import Objects
from skate.node.orphans import Orphans
from skate.node.peers import Peers
from skate.node.pool import IDLE_SECONDS, Pool
from skate.node.proxies import Proxies
from skate.node.reports import Reports
from skate.node.scheduler import Scheduler
from skate.node.session import ControlSession
from skate.node.spilling import Spilling
from skate.node.tasks import Tasks
from skate.node.transfers import Transfers
from skate.node.watchdog import Watchdog
from skate.system import machine
from skate.wire import control_messages as c
from skate.wire import messages as m
from skate.wire.board import Board
from skate.wire.connection import read_inbox
from skate.wire.loop import Loop
from skate.wire.packets import PROCESS_BITS, ids_of, maker_of, node_of
from skate.wire.records import Env, NodeInfo

A = TypeVar("A", bound=m.Answer)

# Packets read from the inbox before other sockets get their turn.
_INBOX_TURN: Final = 256
# When a cluster of one ends, an actor has this long to finish its call and run its exit handlers.
_GRACE_SECONDS: Final = 0.5


class Node:
    def __init__(self, loop: Loop, info: NodeInfo, joined: c.Joined, address: str) -> None:
        self.loop = loop
        self.info = info
        self.session = joined.session
        # Of control; empty in a cluster of one.
        self.address = address
        self.winding_down = False
        # By every process number that each has had.
        self.clients: dict[int, Client] = {}
        self.to_self: deque[m.Message] = deque()
        self.board = Board()
        self.control = ControlSession()
        self.handlers: dict[type[m.Message], Callable[[Any, Any], None]] = {
            m.Ping: lambda client, ping: client.tell(m.Answer(ping.request)),
            m.MoreIds: self._on_more_ids,
            m.CancelAtOwner: lambda _, message: self.tell(maker_of(message.id), message),
            c.TaskRows: self._on_task_rows,
        }
        self.handlers |= dict.fromkeys(c.ControlRequest.__subclasses__(), self._pass_to_control)
        self.peer_handlers: dict[type[m.Message], Callable[[int, Any], None]] = {
            m.CancelAtOwner: self.handlers[m.CancelAtOwner],
        }
        self.control_handlers: dict[type[m.Message], Callable[[Any], None]] = {
            c.Members: self._on_members,
            c.NodeDied: lambda news: self.node_died(news.node, news.reason, news.drained),
            c.Reserve: self._on_reserve,
            c.Unreserve: lambda request: self.bundles.on_unreserve(request),
        }
        self.peers = Peers(self, joined.dead)
        self.environments = Environments(self)
        self.lines = Lines(self)
        self.dispatch = Dispatch(self)
        self.pool = Pool(self)
        self.scheduler = Scheduler(
            Ledger(info.resources), self.dispatch, max(2, machine.cpu_count())
        )
        self.objects = Objects(self)
        self.orphans = Orphans(self)
        self.transfers = Transfers(self)
        self.jobs = Jobs(self)
        self.tasks = Tasks(self)
        self.bundles = Bundles(self.scheduler, self.control.send, self.tasks.group_changed)
        self.spilling = Spilling(self)
        self.hosting = Hosting(self)
        self.actors = Actors(self)
        self.proxies = Proxies(self)
        self.reports = Reports(self)
        self.watchdog = Watchdog(self)
        self.draining = Draining(self)
        self.logs = Logs(os.path.join(info.spill_dir, "logs"))
        self.metrics = Metrics(self)
        self.inspection = Inspection(self)
        self._request_ids = itertools.chain.from_iterable(
            map(ids_of, iter(self.new_process_number, 0))
        )
        self._asking: dict[int, Callable[[Any], None]] = {}
        self._after_inbox: list[Callable[[], None]] = []
        # Messages that have been read from the inbox, and not handled yet.
        self._passed_over: deque[tuple[Client, m.Message]] = deque()
        self._tidy_planned = False
        self._inbox, self._inbox_writer = system.packet_pair()
        loop.watch(self._inbox.fileno(), functools.partial(self._read_inbox, _INBOX_TURN))

    def work(self) -> bool:
        """Do what the last events call for. Say whether there is more to do at once."""
        while self.to_self:
            self.from_peer(self.info.number, self.to_self.popleft())
        if self._after_inbox:
            waiting, self._after_inbox = self._after_inbox, []
            self._read_inbox(None)
            for callback in waiting:
                callback()
        if self.scheduler.stale and not self.winding_down:
            now = time.monotonic()
            self.bundles.run(now)
            self.scheduler.run(now)
            self.reports.send_if_urgent()
            self.plan_tidying()
        if self.objects.store.jobs:
            self.objects.store.step()
        self.objects.sharing.flush()
        stale = self.scheduler.stale and not self.winding_down
        return bool(stale or self.objects.store.jobs or self.to_self or self._after_inbox)

    def wind_down(self) -> None:
        """Begin the end of a cluster of one."""
        self.winding_down = True
        for line in list(self.tasks.lines):
            self.lines.close(line)
        for worker in self.pool.workers.values():
            self.pool.retire(worker, patient=False)
            self.loop.call_later(_GRACE_SECONDS, functools.partial(self.pool.kill, worker))

    # ---- Clients

    def new_process_number(self) -> int:
        return self.info.number << PROCESS_BITS | system.next_number(self.objects.store.fd)

    def welcome_fds(self) -> list[int]:
        inbox = os.dup(self._inbox_writer.fileno())
        try:
            return [inbox, os.dup(self.objects.store.fd)]
        except OSError:
            os.close(inbox)
            raise

    def welcome(self, client: Client, env: Env, fds: list[int]) -> None:
        self.clients[client.process] = client
        welcome = m.Welcome(client.process, self.session, client.job, self.info, env, self.address)
        self.loop.send(client.events, welcome, fds)

    def tell(self, process: int, message: m.Message) -> None:
        if node_of(process) != self.info.number:
            self.peers.send(node_of(process), message)
        elif client := self.clients.get(process):
            client.tell(message)

    def may_be_alive(self, process: int) -> bool:
        if node_of(process) == self.info.number:
            return process in self.clients
        return node_of(process) not in self.peers.dead

    def after_inbox(self, callback: Callable[[], None]) -> None:
        """Call back once everything that clients have written by now has been handled."""
        self._after_inbox.append(callback)

    def catch_up_on_shares(self) -> None:
        """Learn of every object that clients have shared by now, and leave all else for later.

        A call that is read from a line may have overtaken the news of its function and arguments.
        """
        while self._take_from_inbox():
            pass
        waiting, self._passed_over = self._passed_over, deque()
        for client, message in waiting:
            if isinstance(message, m.Share):
                self.handlers[m.Share](client, message)
            else:
                self._passed_over.append((client, message))
        self.after_inbox(lambda: None)

    def worker_died(self, worker: Worker, reason: str) -> None:
        # What it wrote before it died comes before its death.
        self._read_inbox(None)
        lease = self.scheduler.release(worker.process, time.monotonic())
        if lease and (hook := worker.setting_up) and hook.under_way:
            self.dispatch.fail_for_hook(worker, lease, hook.traceback or f"Its worker {reason}.")
        if worker.actor:
            self.hosting.worker_died(worker, reason)
        elif lease:
            self.tasks.worker_died(worker, lease, reason)
        self.client_gone(worker, reason)
        if worker.is_owner:
            self.control.send(c.OwnerDied(worker.process, worker.retiring and not worker.actor))

    def client_gone(self, client: Client, reason: str) -> None:
        self._read_inbox(None)
        for line in list(client.lines):
            self.lines.close(line)
        for number in client.numbers:
            self.clients.pop(number, None)
        self.objects.forget_client(client, reason)
        self.loop.close(client.events)
        for fd in client.fds:
            os.close(fd)

    # ---- Control and other nodes

    def connect_control(self, transmit: Callable[[m.Message], None]) -> None:
        self.control.connect(transmit)
        actors = {id: hosted.incarnation for id, hosted in self.hosting.actors.items()}
        bundles = {group: list(indices) for group, indices in self.bundles.reserved.items()}
        # Control gives up the reservations that were under way, and could not undo a late one.
        self.bundles.waiting.clear()
        self.draining.call_off()
        self.scheduler.stale = True
        transmit(c.Inventory(actors, bundles, list(self.jobs.known)))
        for actor in self.actors.watched:
            transmit(c.WatchActor(actor))
        self.reports.send(full=True)
        for client in self.clients.values():
            if client.is_owner:
                client.tell(m.ReportAgain())

    def ask_control(
        self, _: type[A], done: Callable[[A], None], kind: Callable[..., m.Request], *fields: object
    ) -> None:
        request = next(self._request_ids)
        self._asking[request] = done
        self.control.send(kind(request, *fields))

    def from_control(self, message: m.Message) -> None:
        if not self.control.is_news(message):
            return
        if not isinstance(message, m.Answer):
            self.control_handlers[type(message)](message)
        elif done := self._asking.pop(message.request, None):
            done(message)
        else:
            self.tell(maker_of(message.request), message)

    def from_peer(self, number: int, message: m.Message) -> None:
        self.peer_handlers[type(message)](number, message)

    def node_died(self, number: int, reason: str, drained: bool = False) -> None:
        if number not in self.peers.dead:
            address = self.peers.addresses.get(number)
            self.peers.node_died(number)
            self.spilling.node_died(number, reason, drained)
            self.actors.node_died(number)
            self.proxies.node_died(number)
            self.objects.node_died(number)
            self.transfers.node_died(number, address)
            self.draining.node_died(number)

    def _pass_to_control(self, client: Client, request: c.ControlRequest) -> None:
        if isinstance(request, c.GetLoad):
            self.reports.send()
        client.is_owner = True
        self.control.send(request)

    def _on_task_rows(self, _: Client, rows: c.TaskRows) -> None:
        rows.serial = self.control.outbox.sent + 1
        self.control.send(rows)

    def _on_members(self, message: c.Members) -> None:
        self.peers.learn({n: a for n, a in message.addresses.items() if n not in self.peers.dead})
        self.spilling.members_changed()

    def _on_reserve(self, request: c.Reserve) -> None:
        self.bundles.on_reserve(request, time.monotonic())
        self.dispatch.reschedule_in(RESERVE_SECONDS)

    # ---- The inbox, and tidying

    def _read_inbox(self, most: int | None) -> None:
        for _ in itertools.repeat(None) if most is None else range(most):
            if not self._passed_over and not self._take_from_inbox():
                return
            while self._passed_over:
                client, message = self._passed_over.popleft()
                self.handlers[type(message)](client, message)

    def _take_from_inbox(self) -> bool:
        if (packet := read_inbox(self._inbox)) is None:
            return False
        process, data, fds = packet
        if client := self.clients.get(process):
            client.fds += fds
            for message in client.decoder.feed(data):
                self._passed_over.append((client, message))
        else:
            for fd in fds:
                os.close(fd)
        return True

    def _on_more_ids(self, client: Client, message: m.MoreIds) -> None:
        client.numbers.add(message.process)
        self.clients[message.process] = client

    def plan_tidying(self) -> None:
        if not self._tidy_planned:
            self._tidy_planned = True
            self.loop.call_later(IDLE_SECONDS / 2, self._tidy)

    def _tidy(self) -> None:
        """The slow pass. It stops when there is nothing left for it to do."""
        self._tidy_planned = False
        self.jobs.forget_unused()
        if self.pool.retire_extras(time.monotonic()):
            self.scheduler.recall_idle()
            self.plan_tidying()
