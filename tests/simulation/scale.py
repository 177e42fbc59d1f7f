"""Measure control's CPU time and traffic on a large cluster.

Control, its SQLite store, the encoding and each node's session and heartbeats are real. The nodes
only answer: they start an actor the moment that they are asked to. No time goes on sockets or TLS.
"""

import argparse
import itertools
import logging
import os
import tempfile
import time
from collections import deque

from skate.control.control import TICK_SECONDS, Control
from skate.control.storage import open_storage
from skate.node.reports import HEARTBEAT_SECONDS, Differences
from skate.node.session import ControlSession
from skate.wire import control_messages as c
from skate.wire.framing import FrameDecoder, frame
from skate.wire.packets import PROCESS_BITS, ids_of
from skate.wire.records import Shape

from .samples import actor_spec, amounts, new_job, node_info

# Control's loop handles what has arrived, then stores and sends. A small batch is the dearer case.
MESSAGES_A_TURN = 10
TICKS_A_HEARTBEAT = round(HEARTBEAT_SECONDS / TICK_SECONDS)
JOINS_A_TICK = 20
IDLE_SECONDS = 10
DRIVER = 1 << PROCESS_BITS | 1
# About the size of a small pickled class.
CODE = bytes(1000)


class Node:
    def __init__(self, cluster, number):
        self.session = ControlSession()
        self.session.connect(lambda message: cluster.to_control.append((number, frame(message))))
        self.differences = Differences()
        self.session.send_if_connected(c.Inventory({}, {}, []))
        self.beat(full=True)

    def beat(self, full=False):
        report = self.differences.report(self.session.outbox.sent, full, {}, {}, {})
        self.session.send_if_connected(report)

    def hear(self, message):
        if self.session.is_news(message) and isinstance(message, c.StartActor):
            for constructed in (False, True):
                self.session.send(c.ActorStarted(message.spec.id, message.incarnation, constructed))


class Cluster:
    def __init__(self, storage):
        self.control = Control({})
        self.nodes = {}
        self.to_control = deque()
        self.cpu_seconds = self.bytes_in = self.bytes_out = 0
        self._storage = storage
        self._decode = FrameDecoder().feed
        self._ticks = 0
        self._ids = iter(ids_of(DRIVER))

    def join(self, count, cpus):
        for index in range(len(self.nodes) + 1, len(self.nodes) + count + 1):
            self.to_control.append((0, frame(c.Join(node_info(index, CPU=cpus)))))
            self._run()
            if index % JOINS_A_TICK == 0:
                self._tick()
        self._tick()

    def create_actors(self, count):
        session = self.nodes[1].session
        ids, job = self._ids, new_job(DRIVER)
        session.send(c.StartJob(next(ids), job, 1))
        job.id = 1
        for id in itertools.islice(ids, count):
            spec = actor_spec(id, job, DRIVER, Shape(amounts(CPU=1)), code=CODE)
            session.send(c.CreateActor(id, spec))
            if id % 1000 == 0:
                self._tick()
        self._tick()

    def grow(self, count, cpus):
        """As an autoscaler has it: first the demand, then the nodes."""
        self.create_actors(count * cpus)
        self.join(count, cpus)

    def idle(self):
        assert all(actor.life.constructed for actor in self.control.actors.living.values())
        for _ in range(round(IDLE_SECONDS / TICK_SECONDS)):
            self._tick()
        assert len(self.control.members.usable) == len(self.nodes), "a node was declared dead"

    def lose_a_node(self):
        number, _ = self.nodes.popitem()
        self._turn(lambda: self.control.members.declare_dead(number, "was killed") or [])
        self._run()

    def _tick(self):
        self._ticks += 1
        for number, node in self.nodes.items():
            if (number + self._ticks) % TICKS_A_HEARTBEAT == 0:
                node.beat()
        self._turn(lambda: self.control.tick(TICK_SECONDS) or [])
        self._run()

    def _run(self):
        while self.to_control:
            self._turn(self._handle_some)

    def _handle_some(self):
        answers = []
        for _ in range(min(MESSAGES_A_TURN, len(self.to_control))):
            number, data = self.to_control.popleft()
            self.bytes_in += len(data)
            (message,) = self._decode(data)
            if number:
                self.control.handle(number, message)
            else:
                joined = self.control.members.join(message)
                answers.append((joined.number, joined))
        return answers

    def _turn(self, work):
        start = time.process_time()
        answers = work()
        changes, outgoing = self.control.finish_turn()
        if changes:
            self._storage.write(changes)
        outgoing = answers + outgoing
        self.bytes_out += sum(len(frame(message)) for _, message in outgoing)
        self.cpu_seconds += time.process_time() - start
        for number, message in outgoing:
            if isinstance(message, c.Joined):
                self.nodes[number] = Node(self, number)
            elif number in self.nodes:
                self.nodes[number].hear(message)


def measure(nodes, actors):
    """Yield each phase's name, control's CPU seconds, and the bytes from and to each node."""
    with tempfile.TemporaryDirectory() as folder:
        storage = open_storage(os.path.join(folder, "control.db"))
        cluster, cpus, more = Cluster(storage), -(-actors // nodes), nodes // 10
        for name, seconds, phase in (
            (f"{nodes:,} nodes join", 1, lambda: cluster.join(nodes, cpus)),
            (f"{actors:,} actors start", 1, lambda: cluster.create_actors(actors)),
            ("An idle second", IDLE_SECONDS, cluster.idle),
            (
                f"{more:,} more nodes join, for actors that wait",
                1,
                lambda: cluster.grow(more, cpus),
            ),
            ("A node dies", 1, cluster.lose_a_node),
        ):
            cluster.cpu_seconds = cluster.bytes_in = cluster.bytes_out = 0
            phase()
            share = seconds * nodes
            yield (
                name,
                cluster.cpu_seconds / seconds,
                cluster.bytes_in / share,
                cluster.bytes_out / share,
            )
        storage.close()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation.scale", description=__doc__)
    parser.add_argument("--nodes", type=int, default=2000)
    parser.add_argument("--actors", type=int, default=40_000)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    print("| Phase | Control's CPU | From each node | To each node |\n|---|---|---|---|")
    for name, cpu, sent, received in measure(options.nodes, options.actors):
        print(f"| {name} | {cpu * 1000:,.0f} ms | {sent:,.0f} B | {received:,.0f} B |", flush=True)


if __name__ == "__main__":
    main()
