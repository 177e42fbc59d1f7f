"""One schedule: programs run amid faults, then all heals and settles, then everything is ended."""

import contextlib
import functools

import msgspec

from skate.wire import control_messages as c
from skate.wire.records import NodeInfo
from skate.wire.state_messages import Drain

from . import invariants, settled
from .hosts import ControlHost, NodeHost, stand_ins
from .machine import Machine
from .programs import ACTIONS, ELASTIC_ACTIONS
from .samples import node_info

MOVES = 60
MOST_NODES = 6
# In steps of half a second, enough for every timeout and retry to pass many times.
PATIENCE = 400
MOST_EVENTS_IN_AN_INSTANT = 20_000


class World(Machine):
    current = None

    def __init__(self, seed):
        super().__init__(seed)
        # Drivers stay on two nodes, and their tasks make objects on others, which are drained.
        self.is_elastic = seed % 5 == 0
        self.stored = {}
        self.control_host = None
        self.nodes = {}
        self.processes = {}
        # The nodes whose death is stored. Some may not know it yet.
        self.dead = set()
        self.drained = set()
        # What programs have made, and what has become of it.
        self.actors, self.groups, self.tasks = [], [], []
        self.values, self.callers = {}, {}
        self.freed, self.actor_calls, self.ended = set(), set(), set()
        # The tickets that workers have taken.
        self.started = set()
        # Who asked to kill each process that was an actor at the time.
        self.kills = []
        self._node_count = 0

    @property
    def control(self):
        return self.control_host.control

    def is_living(self, host):
        return host.alive and host.info.number not in self.dead

    def living_nodes(self):
        return [host for host in self.nodes.values() if self.is_living(host)]

    def living_processes(self):
        return [p for host in self.living_nodes() for p in host.processes if p.alive and p.number]

    def store(self, changes):
        for key, value in changes.items():
            invariants.check_write(self, key, value)
            if value is None:
                self.stored.pop(key, None)
                continue
            self.stored[key] = value
            if key.startswith("node/"):
                info = msgspec.msgpack.decode(value, type=NodeInfo)
                if info.was_drained and info.number not in self.dead:
                    invariants.check_drained(self, self.nodes[info.number])
                    self.drained.add(info.number)
                self.dead |= {info.number} if info.death else set()

    def play(self):
        World.current = self
        self.start_control()
        for _ in range(3):
            self.add_node()
        self.add_driver()
        self._run_out()
        # Each schedule has its own mix of faults and of work, so that rare combinations come up.
        faults = self.random.sample(FAULTS, self.random.randint(1, 5))
        self._drain_chance = self.random.choice([0.15] if self.is_elastic else [0, 0, 0.1, 0.4])
        habits = [often * self.random.choice([0.1, 1, 1, 4]) for often in ACTIONS.values()]
        if self.is_elastic:
            habits = [action in ELASTIC_ACTIONS for action in ACTIONS]
        for _ in range(MOVES * (1 + self.is_elastic)):
            self._move(faults, habits)
            if self.chance(self._drain_chance):
                self.drain_node()
            for _ in range(self.random.choice([0, 2, 8, 40])):
                if self.events:
                    self.step()
        self.note("everything heals")
        self.heal()
        self.start_control()
        self.control_host.crash_in = 0
        self._settle(settled.check_resolved)
        self._end_everything()
        self._settle(settled.check_nothing_left)

    def _move(self, faults, habits):
        roll = self.random.random()
        if roll < 0.17:
            fault = self.random.choice(faults)
            self.note(fault.__name__)
            fault(self)
        elif roll < 0.32:
            self.advance(self.random.choice([0.01, 0.1, 0.4]))
        elif roll < 0.36:
            self.note("heals")
            self.heal()
            self.start_control()
        elif roll < 0.41:
            self.add_driver()
        else:
            users = [p for p in self.processes.values() if p.alive and p.number]
            if users := [p for p in users if p.is_driver or p.actor or p.is_at_work()]:
                user = self.random.choice(users)
                (action,) = self.random.choices([*ACTIONS], habits)
                self.run(user, lambda: action(user))
            else:
                self.add_driver()

    def _run_out(self):
        for _ in range(MOST_EVENTS_IN_AN_INSTANT):
            if not self.events:
                return
            self.step()
        raise invariants.Broken("events do not end while time stands still")

    def _settle(self, check):
        for _ in range(PATIENCE):
            self.advance(0.5)
            self._run_out()
            with contextlib.suppress(invariants.Broken):
                return check(self)
        check(self)

    def _end_everything(self):
        self.note("every job ends")
        if not self.living_nodes():
            self.add_node()
        last = self._on(self.living_nodes()[0], NodeHost.start_driver)
        self._run_out()
        for actor in self.control.actors.living.values():
            if actor.spec.detached:
                last.ask(c.KillActor, actor.spec.id, True)
        for id, group in self.control.groups.living.items():
            if group.spec.detached:
                last.ask(c.RemoveGroup, id)
        for process in self.processes.values():
            if process.is_driver:
                process.kill()

    def _on(self, host, method):
        results = []
        self.run(host, lambda: results.append(method(host)))
        return results[0] if results else None

    def _some(self, hosts):
        """A list of one of the hosts that are alive, or of none."""
        alive = [host for host in hosts if host.alive]
        chosen = self.random.sample(alive, min(len(alive), 1))
        self.note("chooses", chosen)
        return chosen

    def _servers(self):
        return [self.control_host, *self.nodes.values()]

    # ---- What may happen

    def start_control(self):
        if not self.control_host or not self.control_host.alive:
            self.control_host = ControlHost(self)
            self._on(self.control_host, ControlHost.start)

    def add_node(self):
        if self._node_count < MOST_NODES or not self.living_nodes():
            self._node_count += 1
            choice = self.random.choice
            resources = {"CPU": choice([0, 1, 2, 3]), "GPU": choice([0, 0, 1, 2])}
            info = node_info(self._node_count, {"zone": choice("ab")}, **resources)
            self.note("adds", info.id, info.resources, info.labels)
            self._on(NodeHost(self, info), NodeHost.start)

    def add_driver(self):
        hosts = list(self.nodes.values())[: 2 if self.is_elastic else None]
        for host in self._some(host for host in hosts if not host.paused):
            self._on(host, NodeHost.start_driver)

    def kill_node(self):
        for host in self._some(self.nodes.values()):
            host.kill()
        self.add_node()

    def drain_node(self):
        for host in self._some(h for h in self.living_nodes() if not h.node.jobs.drivers):
            request = Drain(0, host.info.id)
            self.control_host.post(functools.partial(self.control.handle, -1, request))
        if len(self.living_nodes()) < 3:
            self.add_node()

    def kill_worker(self):
        for process in self._some(p for p in self.processes.values() if p.busy or p.actor):
            process.kill()

    def kill_driver(self):
        for process in self._some(p for p in self.processes.values() if p.is_driver):
            process.kill()

    def restart_control(self):
        if self.control_host.alive:
            self.control_host.kill()
        if self.chance(0.7):
            self.start_control()

    def crash_control_while_storing(self):
        self.start_control()
        self.control_host.crash_in = self.random.randint(1, 3)

    def pause(self):
        for host in self._some(self._servers()):
            host.paused = True

    def partition(self):
        for host in self._some(self._servers()):
            others = self._servers() if self.chance(0.5) else self._some(self._servers())
            self.cut |= {frozenset((host, other)) for other in others if other is not host}

    def stay_silent(self):
        """Cut a node off from control for long enough to be declared dead, while it runs on."""
        for host in self._some(self.nodes.values()):
            self.cut.add(frozenset((host, self.control_host)))
            for _ in range(20 if self.control_host.alive else 0):
                if host.info.number not in self.dead:
                    self.advance(0.2)
                    self._run_out()
            self.add_node()

    def lose_connection(self):
        servers = self._servers()
        for host in self._some(servers):
            ends = [e for e in host.connections if not e.closed and e.peer.host in servers]
            for end in self.random.sample(ends, min(len(ends), 1)):
                end.break_off()
                end.peer.break_off()


FAULTS = [
    World.add_node,
    World.kill_node,
    World.kill_worker,
    World.kill_driver,
    World.restart_control,
    World.crash_control_while_storing,
    World.pause,
    World.partition,
    World.stay_silent,
    World.lose_connection,
]


def play(seeds):
    """Yield each seed's world, and what went wrong in it or None."""
    with stand_ins(lambda: World.current):
        for seed in seeds:
            world = World(seed)
            try:
                world.play()
            except Exception as error:
                yield world, error
            else:
                yield world, None
