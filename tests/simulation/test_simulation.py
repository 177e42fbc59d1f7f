"""A sample of the schedules holds, and the checks notice faults that are planted."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from skate.control.actors import ActorTable
from skate.control.books import Books
from skate.control.control import Control
from skate.control.packing import _Planner
from skate.control.tasks import TaskTable
from skate.node.draining import Draining
from skate.objects.sharing import Sharing

from .__main__ import summary
from .scale import measure
from .world import play


def test_no_invariant_is_broken_in_a_sample_of_schedules():
    seeds = range(150)
    outcomes = zip(seeds, play(seeds), strict=True)
    assert {seed: summary(error) for seed, (_, error) in outcomes if error} == {}


def nothing(*_):
    pass


def any_incarnation(table, _node, id, _incarnation):
    return table.living.get(id)


def updating_regardless(table, id, *_, update=TaskTable.update, **changes):
    row = table.get(id)
    return row and update(table, id, row.state, row.attempt, **changes)


def forgetting(table):
    restore = Control.restore
    return lambda self, name, kind: iter(()) if name == table else restore(self, name, kind)


@pytest.mark.parametrize(
    ("kind", "method", "fault", "rule"),
    [
        (Books, "commit", nothing, "the books add up"),
        (ActorTable, "_may_restart", lambda *_: True, "restarts stay within the limit"),
        (ActorTable, "reconcile", nothing, "an actor that has room starts"),
        (ActorTable, "_current", any_incarnation, "a late message changes nothing"),
        (TaskTable, "update", updating_regardless, "an update is conditional"),
        (_Planner, "match", _Planner.fill, "strategies are respected"),
        (Control, "restore", forgetting("epitaph"), "what has ended does not come back"),
        (Sharing, "entrust", nothing, "a drain loses no object"),
        (Draining, "_occupation", nothing, "a drain stops no work"),
        (Sharing, "give", nothing, "a held object is never freed"),
        (Sharing, "on_given_back", nothing, "nothing leaks: objects"),
    ],
)
def test_a_planted_fault_is_caught(monkeypatch, kind, method, fault, rule):
    monkeypatch.setattr(kind, method, fault)
    with contextlib.closing(play(range(300))) as outcomes:
        assert any(error and summary(error) == rule for _, error in outcomes)


def test_a_seed_replays_the_same_history_in_any_process():
    def history(hash_seed):
        return subprocess.run(
            [sys.executable, "-m", "tests.simulation", "--replay", "3"],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
            stdout=subprocess.PIPE,
            check=True,
            text=True,
        ).stdout.splitlines()

    def without_order_in_maps(lines):
        return [sorted(line) for line in lines]

    first = history("1")
    assert len(first) > 100
    assert without_order_in_maps(first) == without_order_in_maps(history("2"))


def test_an_idle_nodes_traffic_does_not_grow_with_the_cluster():
    small, large = ({name: rest for name, *rest in measure(n, 2 * n)} for n in (20, 200))
    assert large["An idle second"][1:] == pytest.approx(small["An idle second"][1:], rel=0.15)
