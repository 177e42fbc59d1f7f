"""Responds to surveys, after asking the node's processes what only they know."""

import functools
import itertools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Final

from skate import system
from skate.node import logs
from skate.node.clients import Client, Worker
from skate.system import machine
from skate.wire import state_messages as s
from skate.wire.packets import FUNCTION_BIT, encode, size_of

if TYPE_CHECKING:
    from skate.node.node import Node

# A process that has not responded by now is taken to be holding its GIL.
_PATIENCE_SECONDS: Final = {"stacks": 1.0, "debug": 1.0, "calls": 1.0, "objects": 5.0}
_DUMP_SECONDS: Final = 0.1

Respond = Callable[[object], None]


class _Round:
    def __init__(self, processes: list[s.Process], done: Callable[[], None]) -> None:
        self.unheard = {process.number: process for process in processes}
        self.done = done


class Inspection:
    def __init__(self, node: "Node") -> None:
        self._node = node
        self._rounds: dict[int, _Round] = {}
        self._numbers = itertools.count()
        node.handlers[s.Response] = self._on_response
        node.control_handlers[s.Inquiry] = self._on_inquiry

    def _on_inquiry(self, inquiry: s.Inquiry) -> None:
        node, question = self._node, inquiry.question

        def respond(finding: object) -> None:
            finding = None if isinstance(finding, Exception) else finding
            node.control.send_if_connected(s.Response(inquiry.number, encode(finding)))

        match question.topic:
            case "machine":
                respond(self._machine())
            case "metrics":
                respond(node.metrics.snapshot())
            case "logs":
                respond(sorted(node.logs.paths()))
            case "log":
                read = functools.partial(logs.read, *node.logs.reading(question))
                node.loop.in_thread(read, respond)
            case "processes":
                respond(self._processes(question.pid))
            case "objects":
                self.ask(question, lambda found: respond(self._holdings(found)))
            case "stacks":
                self.ask(question, functools.partial(self._add_forced_stacks, respond))
            case "debug":
                self.ask(question, respond)

    def _machine(self) -> s.Machine:
        store, memory = self._node.objects.store, machine.Memory()
        return s.Machine(
            machine.cpu_count(),
            machine.cpu_seconds(),
            memory.used(),
            memory.limit,
            store.allocator.capacity - store.allocator.free_bytes,
            store.allocator.capacity,
            sum(block.size for block in store.blocks.values() if block.on_disk),
            len(self._node.pool.workers),
        )

    def _processes(self, pid: int) -> list[s.Process]:
        clients = dict.fromkeys(self._node.clients.values())
        return [self._describe(c) for c in clients if c.pid and pid in (0, c.pid)]

    def _describe(self, client: Client) -> s.Process:
        node, ticket = self._node, 0
        lease = node.scheduler.task_leases.get(client.process)
        if lease and isinstance(client, Worker) and node.board.is_busy(client.slot):
            ticket = node.board.last_ticket(client.slot)
        return s.Process(
            client.process,
            client.pid,
            client.job.id,
            not isinstance(client, Worker),
            client.actor,
            ticket,
            lease.amounts if lease and ticket else (),
            bool(lease and lease.lending),
            machine.private_memory(client.pid),
        )

    def _holdings(self, processes: list[s.Process]) -> s.Holdings:
        directory, blocks = self._node.objects.directory, self._node.objects.store.blocks
        holds = [
            (id, str(holder[0]), holder[1])
            for holder, ids in directory.held.items()
            if isinstance(holder, tuple) and holder[0] in ("job", "recipe", "detached")
            for id in ids
        ]
        holds += [
            (child, "function" if id & FUNCTION_BIT else "object", id)
            for id, entry in directory.entries.items()
            for child in entry.children
        ]
        entries = directory.entries.items()
        return s.Holdings(
            processes,
            [hold for hold in holds if hold[0] not in blocks and not hold[0] & FUNCTION_BIT],
            {id: size_of(entry.payload) for id, entry in entries if entry.payload},
        )

    def ask(self, question: s.Question, done: Callable[[list[s.Process]], None]) -> None:
        number, processes = next(self._numbers), self._processes(question.pid)
        self._rounds[number] = _Round(processes, functools.partial(done, processes))
        for process in processes:
            self._node.tell(process.number, s.Inquiry(number, question))
        patience = _PATIENCE_SECONDS[question.topic] if processes else 0
        self._node.loop.call_later(patience, functools.partial(self._finish, number))

    def _on_response(self, client: Client, response: s.Response) -> None:
        asking = self._rounds.get(response.number)
        if asking and (process := asking.unheard.pop(client.process, None)):
            process.finding = response.finding
            if not asking.unheard:
                self._finish(response.number)

    def _finish(self, number: int) -> None:
        if asking := self._rounds.pop(number, None):
            asking.done()

    def _add_forced_stacks(self, respond: Respond, processes: list[s.Process]) -> None:
        """Have silent workers dump their stacks from a signal handler, which needs no GIL.

        That is safe only while frames stand still, so it is not the first resort.
        """
        workers = self._node.pool.workers
        silent = [p for p in processes if p.finding is None and p.number in workers]
        for process in silent:
            system.request_stack_dump(process.pid)

        def collect() -> None:
            for process in silent:
                if dump := system.take_stack_dump(process.pid):
                    process.finding = encode(f"It is holding the GIL.\n{_without_skate(dump)}")
            respond(processes)

        self._node.loop.call_later(_DUMP_SECONDS if silent else 0, collect)


def _without_skate(dump: str) -> str:
    """Leave out skate's frames, and the threads that have no others but the standard library's."""
    plumbing = (os.path.dirname(os.path.dirname(__file__)) + os.sep, "/threading.py", '"<string>"')
    threads = (
        [line for line in thread.splitlines() if not any(part in line for part in plumbing)]
        for thread in dump.split("\n\n")
    )
    return "".join(f"{line}\n" for lines in threads if len(lines) > 1 for line in lines)
