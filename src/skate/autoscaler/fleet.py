"""What the autoscaler remembers between plans: actions under way, failures, and decisions.

It has no clock and does no I/O. Losing it in a restart costs only its timers, since the machines
are the provider's to know and the nodes are control's.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Final

import msgspec

from skate.autoscaler.config import ClusterConfig
from skate.autoscaler.plan import Action, Launch, Plan, Removal, Worker, plan
from skate.autoscaler.providers.base import Machine, new_machine_id
from skate.autoscaler.records import Decision, MachineRow, Report, TypeRow
from skate.wire.control_messages import Load
from skate.wire.records import Shape
from skate.wire.shapes import describe_needs

FIRST_BACKOFF_SECONDS: Final = 5.0
LONGEST_BACKOFF_SECONDS: Final = 300.0
# Before a node that refused is asked again, or a machine that is still there terminated again.
RETRY_SECONDS: Final = 5.0
# A type whose nodes die this young, so many times in a row, is failing too.
_YOUNG_SECONDS: Final = 60.0
_YOUNG_DEATHS: Final = 3
_DECISIONS_KEPT: Final = 100
_LONGEST_REASON: Final = 2000


@dataclass
class _Entry:
    machine: Machine
    since: float
    action: Action = ""
    # When the provider's call returned. Only a listing begun after that shows its effect.
    returned_at: float | None = None
    joined_at: float | None = None
    # Why its node last refused to drain, or its termination failed, and when to try again.
    obstacle: str = ""
    retry_at: float = 0.0
    terminations: int = 0
    # It has been listed since its last termination.
    is_lingering: bool = False


@dataclass
class _Backoff:
    seconds: float
    until: float
    reason: str


class Fleet:
    def __init__(self, config: ClusterConfig, earlier: Iterable[Decision] = ()) -> None:
        self.config = config
        self.decisions = deque(earlier, _DECISIONS_KEPT)
        self._entries: dict[str, _Entry] = {}
        self._backoffs: dict[str, _Backoff] = {}
        self._young_deaths: defaultdict[str, list[float]] = defaultdict(list)
        self._plan = Plan([], [], [], {})
        self._requested: Sequence[tuple[Shape, int]] = ()
        self._proposed: Counter[str] = Counter()

    def follow(self, config: ClusterConfig) -> None:
        """A new file may be the cure for what failed, so every type gets a fresh start."""
        self.config = config
        self._backoffs.clear()
        self._young_deaths.clear()

    def decide(
        self, load: Load, requested: Sequence[tuple[Shape, int]], now: float
    ) -> tuple[list[Machine], list[Removal]]:
        """Return the machines to launch and to remove. Each outcome must be told."""
        workers = [
            Worker(entry.machine, now - entry.since, entry.action, now >= entry.retry_at)
            for entry in self._entries.values()
        ]
        failing = {name: each.reason for name, each in self._backoffs.items() if now < each.until}
        self._plan = plan(self.config, load, workers, requested, failing)
        self._requested = requested
        for machine_id, node in self._plan.nodes.items():
            entry = self._entries[machine_id]
            name = entry.machine.node_type
            entry.joined_at = now if entry.joined_at is None else entry.joined_at
            if name in self._backoffs or name in self._young_deaths:
                self._forgive(name, entry.joined_at, now)
            if not (node.idle_seconds or entry.action):
                entry.obstacle = ""
        for removal in self._plan.removals:
            self._begin_removal(removal, now)
        removals = [*self._plan.removals]
        for entry in self._entries.values():
            if entry.is_lingering and now >= entry.retry_at:
                entry.is_lingering, entry.returned_at = False, None
                removals.append(Removal(entry.machine, "it is still there"))
        launches = self._confirmed(self._plan.launches, bool(load.waiting or load.pending_groups))
        machines = []
        for name, count, reason in launches:
            self._note(now, f"Launching {count} of {name}", reason)
            machines += [Machine(new_machine_id(), name, "pending") for _ in range(count)]
        self._entries |= {machine.id: _Entry(machine, now, "launching") for machine in machines}
        return machines, removals

    def listed(self, machines: Iterable[Machine], asked_at: float, now: float) -> None:
        listing = {machine.id: machine for machine in machines}
        for machine_id, machine in listing.items():
            entry = self._entries.setdefault(machine_id, _Entry(machine, now))
            if machine.state != entry.machine.state:
                entry.since = now
            entry.machine = machine
        for machine_id, entry in list(self._entries.items()):
            if entry.action and (entry.returned_at is None or asked_at < entry.returned_at):
                continue
            if machine_id not in listing:
                del self._entries[machine_id]
                if entry.action != "terminating":
                    self._note(
                        now, f"Lost {_title(entry.machine)}", "the provider no longer has it"
                    )
                    if entry.joined_at is None:
                        self._back_off(entry.machine, "it was gone before its node joined", now)
            elif entry.action == "launching":
                entry.action, entry.since = "", now
            elif entry.action == "terminating":
                entry.is_lingering = True

    def launched(self, machine_id: str, error: str, now: float) -> None:
        """After an error, the machine is taken to be terminating."""
        entry = self._entries[machine_id]
        if error:
            entry.action = "terminating"
            self._back_off(entry.machine, error, now)
        else:
            entry.returned_at = now

    def refused(self, machine_id: str, why: str, now: float) -> None:
        entry = self._entries[machine_id]
        if entry.obstacle != (obstacle := f"its node {why}"):
            self._note(now, f"Keeping {_title(entry.machine)}", obstacle)
        entry.action, entry.obstacle, entry.retry_at = "", obstacle, now + RETRY_SECONDS

    def terminated(self, machine_id: str, error: str, now: float) -> None:
        entry = self._entries[machine_id]
        if error and error != entry.obstacle:
            self._note(now, f"Could not terminate {_title(entry.machine)}", error)
        entry.action, entry.obstacle = "terminating", error
        pause = min(RETRY_SECONDS * 2 ** min(entry.terminations, 10), LONGEST_BACKOFF_SECONDS)
        entry.returned_at, entry.retry_at = now, now + pause
        entry.terminations += 1

    def report(self, problems: list[str], now: float) -> Report:
        config, rows = self.config, list(map(self._row, self._entries.values()))
        counts = Counter((row.node_type, row.state) for row in rows)
        types = []
        for name, spec in config.available_node_types.items():
            starting = sum(counts[name, state] for state in ("launching", "pending", "starting"))
            limit = config.worker_limit(name)
            row = TypeRow(name, counts[name, "running"], starting, spec.min_workers, limit)
            if backoff := self._backoffs.get(name):
                row.failure, row.retry_at = backoff.reason, backoff.until
            if limit:
                types.append(row)
        requested = [
            f"{count} x {describe_needs(shape.resources, shape.selectors)}"
            for shape, count in self._requested[:_DECISIONS_KEPT]
        ]
        name, provider, unmet = config.cluster_name, config.provider["type"], self._plan.unmet
        return Report(
            now, name, provider, types, rows, requested, unmet, problems, [*self.decisions]
        )

    def _confirmed(self, launches: list[Launch], is_sampled: bool) -> list[Launch]:
        """Keep only what the last plan wanted too, if the snapshot may count work twice.

        A task that has just started can show as running on one node and as waiting on another.
        """
        confirmed, proposed = [], Counter[str]()
        for launch in launches:
            name, count = launch.node_type, launch.machines
            now = min(count, self._proposed[name]) if is_sampled else count
            self._proposed[name] -= now
            proposed[name] += count - now
            if now:
                confirmed.append(launch._replace(machines=now))
        self._proposed = proposed
        return confirmed

    def _begin_removal(self, removal: Removal, now: float) -> None:
        entry = self._entries[removal.machine.id]
        entry.action, entry.returned_at = "draining" if removal.node_id else "terminating", None
        if entry.obstacle and removal.node_id:
            return  # It is only another try.
        machine = entry.machine
        if removal.fault == "no node" and entry.joined_at is None:
            self._back_off(machine, removal.reason, now)
            return
        self._note(now, f"{entry.action.title()} {_title(machine)}", removal.reason)
        joined_at = entry.joined_at
        if removal.fault and joined_at is not None and now - joined_at < _YOUNG_SECONDS:
            self._young_deaths[machine.node_type].append(now)
            if len(self._young_deaths[machine.node_type]) >= _YOUNG_DEATHS:
                self._back_off(machine, f"its nodes die young; of the last, {removal.reason}", now)

    def _forgive(self, name: str, joined_at: float, now: float) -> None:
        """A node that joins clears its type's failures; after young deaths, only if it lasts."""
        if deaths := self._young_deaths.get(name):
            if joined_at <= deaths[-1] or now - joined_at < _YOUNG_SECONDS:
                return
        elif joined_at < now:
            return
        self._backoffs.pop(name, None)
        self._young_deaths.pop(name, None)

    def _back_off(self, machine: Machine, reason: str, now: float) -> None:
        name, reason = machine.node_type, _shortened(reason)
        last = self._backoffs.get(name)
        if last and now < last.until:
            return  # It was launched together with one that has been counted.
        seconds = min(2 * last.seconds, LONGEST_BACKOFF_SECONDS) if last else FIRST_BACKOFF_SECONDS
        self._backoffs[name] = _Backoff(seconds, now + seconds, reason)
        self._note(now, f"Backing off from {name} for {seconds:g} s", reason)

    def _note(self, now: float, action: str, reason: str) -> None:
        self.decisions.append(Decision(now, action, _shortened(reason)))

    def _row(self, entry: _Entry) -> MachineRow:
        machine, node = entry.machine, self._plan.nodes.get(entry.machine.id)
        if node and machine.state == "pending":  # The provider is asked less often than control.
            machine = msgspec.structs.replace(machine, state="running", note="")
        state: str = entry.action or machine.state
        if state == "draining" and entry.obstacle:
            state = "running"  # It has refused before, and is only being asked again.
        if state == "running" and not node:
            state = "starting"
        note, node_id = _shortened(entry.obstacle or machine.note), node.info.id if node else ""
        return MachineRow(machine.id, machine.node_type, machine.name, state, note, node_id)


def _title(machine: Machine) -> str:
    return f"{machine.name or machine.id} of {machine.node_type}"


def _shortened(text: str) -> str:
    """A failed command's output says most at its start and its end."""
    half = _LONGEST_REASON // 2
    return text if len(text) <= _LONGEST_REASON else f"{text[: half - 5]} ... {text[-half:]}"
