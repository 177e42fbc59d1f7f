"""Whole programs: the example, and one written for Ray Train, on each engine."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
RAY_PYTHON = os.environ.get("SKATE_TEST_RAY_PYTHON")

pytestmark = pytest.mark.slow

PROGRAM = """
import os, sys
import train_models
from train_loops import die, fit, own_gpu
from skate import train, tune
from skate.engine import ray
from skate.train.torch import TorchTrainer
from skate.tune.integration.ray_train import TuneReportCallback

def before_step(*place, mark=f"{sys.argv[1]}/killed"):
    if place == (1, 2, 1) and not os.path.exists(mark):
        open(mark, "w").close()
        die()

ray.init(address="local", num_cpus=2, num_gpus=1, include_dashboard=False)
config, failures = {"before_step": before_step}, train.FailureConfig(1)
result = fit(train_models.loop, sys.argv[1], 2, TorchTrainer, config, failure_config=failures)
train_models.assert_weights_of_one_process(result.checkpoint)
print(ray.__name__, "went on from epoch", result.metrics["first"])

class Saboteur(train.UserCallback):
    def after_report(self, *_):
        if tune.get_context().get_trial_id().endswith("0"):
            die()

def trial(config, folder=sys.argv[1]):
    halves = {"use_gpu": True, "resources_per_worker": {"GPU": 0.5}}
    run = {"name": str(config["n"]), "callbacks": [Saboteur(), TuneReportCallback()]}
    fit(lambda: train.report({"gpu": own_gpu()}), folder, scaling=halves, **run)

# The second trial needs the GPU that the first had when it was killed.
killed, second = tune.Tuner(
    trial,
    param_space={"n": tune.grid_search([0, 1])},
    tune_config=tune.TuneConfig(max_concurrent_trials=1),
    run_config=tune.RunConfig(storage_path=sys.argv[1], verbose=0),
).fit()
assert killed.error and second.metrics["gpu"] == "0"
"""

WRITTEN_FOR_RAY = """
import sys
import ray.train.torch
from ray.train import RunConfig, ScalingConfig

def loop(config):
    return ray.train.get_context().get_world_size() * config["n"], str(ray.train.torch.get_device())

ray.init(num_cpus=2)
print(ray.train.torch.TorchTrainer(
    train_loop_per_worker=loop,
    train_loop_config={"n": 21},
    scaling_config=ScalingConfig(num_workers=2, use_gpu=False),
    run_config=RunConfig(storage_path=sys.argv[1]),
).fit().return_value)
"""


def run(*command, **variables):
    done = subprocess.run(command, env={**os.environ, **variables}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_the_digits_example_learns(tmp_path):
    done = run(sys.executable, ROOT / "examples/train/digits.py", tmp_path)
    assert float(re.search(r"accuracy (\S+)", done.stdout)[1]) > 0.95


def test_a_program_for_ray_runs_unchanged_and_says_nothing_more(tmp_path):
    (tmp_path / "main.py").write_text(WRITTEN_FOR_RAY)
    done = run(sys.executable, "-m", "skate", "run", tmp_path / "main.py", tmp_path)
    assert done.stdout == "(42, 'cpu')\n"
    # Torch complains on a machine that has no DNS.
    assert not [line for line in done.stderr.splitlines() if "[c10d] The hostname" not in line]


@pytest.mark.skipif(not RAY_PYTHON, reason="needs Ray's Python in SKATE_TEST_RAY_PYTHON")
@pytest.mark.timeout(300)
def test_training_recovers_on_rays_core_alone_and_under_tune(tmp_path):
    path = os.pathsep.join([str(ROOT / "src"), str(Path(__file__).parent)])
    done = run(RAY_PYTHON, "-c", PROGRAM, tmp_path, SKATE_ENGINE="ray", PYTHONPATH=path)
    assert "ray went on from epoch 2" in done.stdout
