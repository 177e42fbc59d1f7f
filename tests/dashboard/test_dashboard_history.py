"""The record of load over time, on made-up readings."""

from types import SimpleNamespace

import pytest

from skate.dashboard.history import History


def record(history, now, busy, finished=0):
    """`busy` has each node's CPU seconds. A node has as many CPUs as its id has letters."""
    nodes, machines = [], {}
    for id, cpu_seconds in busy.items():
        info = SimpleNamespace(id=id, resources={"CPU": len(id)}, serves_one_driver=False)
        nodes.append(SimpleNamespace(info=info, free={"CPU": len(id) - 1}))
        sizes = {"memory_used": 1, "memory_total": 4, "store_used": 0, "store_total": 0}
        machines[id] = SimpleNamespace(cpus=len(id), cpu_seconds=cpu_seconds, **sizes)
    counts = [SimpleNamespace(states={"FINISHED": finished})]
    history.record(now, SimpleNamespace(nodes=nodes), machines, counts)


def test_rates_come_from_differences_and_nodes_count_by_their_size():
    history = History()
    record(history, 100, {"a": 50, "bbb": 70}, finished=1000)
    record(history, 102, {"a": 52, "bbb": 70, "new": 9000}, finished=1500)
    [sample] = history.cluster.since(0)
    assert (sample.cpu, sample.memory, sample.store, sample.reserved) == (0.25, 0.25, 0, 0.5)
    assert sample.finished == 250
    assert {id: track.recent[-1].cpu for id, track in history.nodes.items()} == {"a": 1, "bbb": 0}
    record(history, 104, {"a": 52}, finished=3)
    assert history.cluster.recent[-1].finished == 0


def test_old_samples_become_means_and_dead_nodes_are_forgotten():
    history = History()
    for step in range(12_000):
        dead = {"b": 0} if step < 5 else {}
        record(history, 2 * step, {"a": 2 * (step // 2), **dead})
    samples = history.cluster.since(0)
    times = [sample.time for sample in samples]
    assert times == sorted(times)
    assert len(samples) < 700
    assert times[-1] - times[0] == pytest.approx(6 * 3600, abs=120)
    assert (samples[0].cpu, {samples[-1].cpu, samples[-2].cpu}) == (0.5, {0, 1})
    assert list(history.nodes) == ["a"]
