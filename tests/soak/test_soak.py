"""A few seconds of each long-running workload, and proof that the checks can fail."""

import json
import random
import subprocess
import sys
from pathlib import Path

import pytest

from .__main__ import LEAKS, WORKLOADS
from .trends import ALLOWANCES, rising


def soak(folder, *arguments):
    command = [sys.executable, "-m", "tests.soak", "--out", folder, *arguments]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", WORKLOADS)
def test_workload_gives_right_answers(name, tmp_path):
    finished = soak(tmp_path, name, "--seconds", "4")
    assert finished.returncode == 0, finished.stdout + finished.stderr
    record = json.loads((tmp_path / f"{name}.json").read_text())
    assert record["operations"] > 0 and "build" in record["run"]
    assert record["samples"][-1].keys() >= ALLOWANCES.keys()
    assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.parametrize("kind", LEAKS)
def test_a_planted_leak_fails_the_run(kind, tmp_path):
    flags = ("--seconds", "12", "--warm-up-seconds", "0", "--plant-leak", kind)
    finished = soak(tmp_path, "workflows", *flags)
    measure = "disk" if kind == "objects" else kind  # They outgrow the store, and are spilled.
    assert finished.returncode == 1 and f"Upward trend in {measure}" in finished.stdout


@pytest.mark.slow
def test_a_round_that_takes_too_long_is_a_stall(tmp_path):
    finished = soak(tmp_path, "shuffle", "--seconds", "0.1", "--stall-seconds", "0.001")
    assert finished.returncode == 1 and "Stalled" in finished.stdout


@pytest.mark.parametrize("seed", range(20))
def test_peaks_are_no_leak_but_a_rising_floor_is(seed):
    rng = random.Random(seed)
    name = rng.choice(list(ALLOWANCES))
    level = dict.fromkeys(ALLOWANCES, 100)
    peaks = [0 if step % 5 == 0 else rng.randrange(1000) for step in range(40)]
    assert not rising([level | {name: 100 + peak} for peak in peaks])
    slope = ALLOWANCES[name] / 5
    [finding] = rising([level | {name: peak + slope * step} for step, peak in enumerate(peaks)])
    assert name in finding
