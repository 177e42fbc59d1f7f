"""Whole programs: what they print, the example, and one written for Ray Tune, on each engine."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FOR_RAY = Path(__file__).with_name("written_for_ray.py")
RAY_PYTHON = os.environ.get("SKATE_TEST_RAY_PYTHON")

# As Ray Tune 2.61 prints them.
TRIALS = """\
trial [3, 112, 4, true, "checkpoint_000003", false]
trial [1, 101, 1, true, "checkpoint_000000", false]
trial [1, 2, 3, 4]
trial [4, 6, 2, true, "checkpoint_000000", false]
trial [0, null, null, null, null, true]
trial [4, 6, 2, true, "checkpoint_000000", false]
"""

SHOWING = """
import sys
from skate import tune

tune.Tuner(
    lambda config: {"loss": config["x"] / 4},
    param_space={"x": tune.grid_search([2, 1]), "label": tune.choice(["a\\x1b[31m"])},
    tune_config=tune.TuneConfig(metric="loss", mode="min"),
    run_config=tune.RunConfig(storage_path=sys.argv[1]),
).fit()
"""
ROW = r"_00001 +TERMINATED +0.25 +1 +\S+ +1 +a\\x1b\[31m"


def output_of(*command, **variables):
    done = subprocess.run(command, env={**os.environ, **variables}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_log_gets_plain_lines(tmp_path):
    output = output_of(sys.executable, "-c", SHOWING, tmp_path)
    assert output.count("Finished: ") == 2 and re.search(ROW, output)
    assert re.search(r"Best: \S+_00001 +loss=0.25 +x=1", output) and "\x1b" not in output


def test_a_terminal_gets_a_table_that_is_redrawn(tmp_path):
    on_terminal = "import pty, sys; pty.spawn(sys.argv[1:])"
    command = (sys.executable, "-c", on_terminal, sys.executable, "-c", SHOWING, tmp_path)
    output = output_of(*command, TERM="xterm", COLUMNS="120")
    first, _, last = output.rpartition("\x1b[2K")
    assert "none yet" in first and re.search(ROW, last) and "Finished: " not in output


def test_a_program_for_ray_runs_unchanged(tmp_path):
    assert output_of(sys.executable, "-m", "skate", "run", FOR_RAY, tmp_path) == TRIALS


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.skipif(not RAY_PYTHON, reason="needs Ray's Python in SKATE_TEST_RAY_PYTHON")
def test_tune_runs_on_rays_core(tmp_path):
    variables = {"SKATE_ENGINE": "ray", "PYTHONPATH": str(ROOT / "src")}
    variables["RAY_raylet_start_wait_time_s"] = "300"  # For a loaded machine.
    lines = output_of(RAY_PYTHON, FOR_RAY, tmp_path, **variables).splitlines(keepends=True)
    assert "".join(line for line in lines if line.startswith("trial [")) == TRIALS


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_example_finds_a_good_model(tmp_path):
    output = output_of(sys.executable, ROOT / "examples/tune/digits_svm.py", tmp_path)
    assert float(re.search(r"^accuracy (\S+)", output, re.MULTILINE)[1]) > 0.97
