"""The load of each node and of the whole cluster over the last hours. It has no I/O."""

from collections import deque
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Final

import msgspec

from skate.state.reports import TaskCount
from skate.wire.control_messages import Load
from skate.wire.state_messages import Machine

SAMPLE_SECONDS: Final = 2
# The last ten minutes are kept as they were sampled, and six hours as means of a minute each.
_RECENT: Final = 300
_PER_MEAN: Final = 30
_MEANS: Final = 360


class Sample(msgspec.Struct, gc=False):
    time: float
    # Fractions of what there is.
    cpu: float
    memory: float
    store: float
    reserved: float
    # Tasks a second, for the cluster alone.
    finished: float = 0
    failed: float = 0


class Track:
    def __init__(self) -> None:
        self.recent: deque[Sample] = deque(maxlen=_RECENT)
        self._means: deque[Sample] = deque(maxlen=_MEANS)
        self._count = 0

    def add(self, sample: Sample) -> None:
        self.recent.append(sample)
        self._count += 1
        if self._count % _PER_MEAN == 0:
            self._means.append(_mean(list(self.recent)[-_PER_MEAN:]))

    def since(self, time: float) -> list[Sample]:
        older = [mean for mean in self._means if mean.time < self.recent[0].time]
        return [sample for sample in (*older, *self.recent) if sample.time >= time]


class History:
    def __init__(self) -> None:
        self.cluster = Track()
        self.nodes: dict[str, Track] = {}
        # As they were at the last sample.
        self.machines: Mapping[str, Machine] = {}
        self._time = 0.0
        self._ended = (0, 0)

    def record(
        self, now: float, load: Load, machines: Mapping[str, Machine], counts: Sequence[TaskCount]
    ) -> None:
        seconds, samples = now - self._time, []
        reserved = total = 0
        for node in load.nodes:
            id, cpus = node.info.id, node.info.resources.get("CPU", 0)
            machine, before = machines.get(id), self.machines.get(id)
            if machine and before and not node.info.serves_one_driver:
                taken = cpus - node.free.get("CPU", 0)
                reserved, total = reserved + taken, total + cpus
                sample = Sample(
                    now,
                    _fraction(machine.cpu_seconds - before.cpu_seconds, seconds * machine.cpus),
                    _fraction(machine.memory_used, machine.memory_total),
                    _fraction(machine.store_used, machine.store_total),
                    _fraction(taken, cpus),
                )
                self.nodes.setdefault(id, Track()).add(sample)
                samples.append((sample, machine))
        ended = (_total(counts, "FINISHED"), _total(counts, "FAILED"))
        if samples and seconds > 0:
            # A control that has restarted counts from zero.
            rates = (
                round(max(a - b, 0) / seconds, 1) for a, b in zip(ended, self._ended, strict=True)
            )
            self.cluster.add(Sample(now, *_overall(samples), _fraction(reserved, total), *rates))
        self.machines, self._time, self._ended = machines, now, ended
        oldest = now - _MEANS * _PER_MEAN * SAMPLE_SECONDS
        self.nodes = {id: t for id, t in self.nodes.items() if t.recent[-1].time > oldest}


def _overall(samples: Sequence[tuple[Sample, Machine]]) -> tuple[float, float, float]:
    machines = [machine for _, machine in samples]
    return (
        _fraction(sum(s.cpu * m.cpus for s, m in samples), sum(m.cpus for m in machines)),
        _fraction(sum(m.memory_used for m in machines), sum(m.memory_total for m in machines)),
        _fraction(sum(m.store_used for m in machines), sum(m.store_total for m in machines)),
    )


def _total(counts: Sequence[TaskCount], state: str) -> int:
    return sum(count.states.get(state, 0) for count in counts)


def _fraction(part: float, whole: float) -> float:
    return round(min(max(part / whole, 0), 1), 4) if whole > 0 else 0


def _mean(samples: Sequence[Sample]) -> Sample:
    return Sample(*map(fmean, zip(*map(msgspec.structs.astuple, samples), strict=True)))
