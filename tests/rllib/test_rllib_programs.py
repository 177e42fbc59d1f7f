"""Whole programs: under Tune, with Ray's imports, and the example."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from rl_support import Counter, learner_results, small

from skate import tune
from skate.rllib.algorithms import IMPALA, Algorithm, IMPALAConfig, PPOConfig

ROOT = Path(__file__).parents[2]
RETURN = "env_runners/episode_return_mean"


def fit(trainable, config, folder, iterations=2, **run_config):
    stop = {"num_env_steps_sampled_lifetime": 64 * iterations}
    run_config = tune.RunConfig(storage_path=str(folder), stop=stop, verbose=0, **run_config)
    results = tune.Tuner(trainable, param_space=config, run_config=run_config).fit()
    assert not results.errors
    return results


@pytest.mark.parametrize("name", ["PPO", "IMPALA"])
def test_tune_searches_a_config_and_its_checkpoint_opens(runtime, tmp_path, name):
    tune.register_env("counter", lambda context: Counter(context))
    config = small(name, "counter", {"length": tune.grid_search([2, 4])}, num_env_runners=1)
    results = fit(name, config.training(lr=tune.loguniform(1e-4, 1e-2)), tmp_path)
    best = results.get_best_result(RETURN, "max")
    assert len(results) == 2 and best.metrics["env_runners"]["episode_return_mean"] == 4
    assert learner_results(best.metrics)["default_optimizer_learning_rate"] == best.config["lr"]
    restored = Algorithm.from_checkpoint(best.checkpoint)
    restored.stop()
    assert (type(restored).__name__, restored.iteration) == (name, 2)


@pytest.mark.parametrize("trainable", ["PPO", IMPALA])
def test_a_durable_trial_goes_on_from_its_last_iteration(runtime, tmp_path, runs, trainable):
    def die_once(result, **_):
        runs.write(result["training_iteration"])
        if runs.read() == ["1", "2", "3"]:
            os._exit(1)

    config = small(getattr(trainable, "__name__", trainable), num_env_runners=1)
    config.callbacks(on_train_result=die_once)
    retry = tune.FailureConfig(max_failures=1)
    (result,) = fit(tune.durable(trainable), config, tmp_path, 4, failure_config=retry)
    assert runs.read() == ["1", "2", "3", "3", "4"]
    assert learner_results(result.metrics)["num_grad_updates_lifetime"] == 4
    assert Algorithm.from_checkpoint(result.checkpoint).iteration == 4


def test_a_bad_value_from_a_search_fails_only_its_trial(runtime, tmp_path):
    config = small(gamma=tune.grid_search([1.2, 0.9]), lambda_=1.08)
    run_config = tune.RunConfig(storage_path=str(tmp_path), stop={"training_iteration": 1})
    bad, good = tune.Tuner("PPO", param_space=config, run_config=run_config).fit()
    assert "gamma is 1.2" in str(bad.error) and good.error is None


def test_a_trial_reserves_its_runners_and_learners():
    def bundles(config):
        return config.algo_class.default_resource_request(config.to_dict()).bundles

    assert bundles(IMPALAConfig().evaluation(evaluation_num_env_runners=1)) == [{"CPU": 1}] * 4
    config = PPOConfig().env_runners(num_env_runners=0).learners(num_gpus_per_learner=0.25)
    assert bundles(config) == [{"CPU": 1, "GPU": 0.25}]
    assert bundles(config.learners(num_learners=2)) == [{"CPU": 1}, {"GPU": 0.25}, {"GPU": 0.25}]


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_a_program_for_ray_runs_quietly_and_may_end_while_it_learns(tmp_path):
    (program := tmp_path / "program.py").write_text("""
import sys
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS, EPISODE_RETURN_MEAN

config = IMPALAConfig().environment("CartPole-v1").env_runners(num_env_runners=1)
algorithm = config.reporting(min_time_s_per_iteration=0).debugging(seed=0).build()
result = algorithm.train()
print(result[ENV_RUNNER_RESULTS][EPISODE_RETURN_MEAN] > 8, "torch._dynamo" in sys.modules)

# As after Ctrl-C: the learner's thread is left with work.
algorithm.config.num_epochs = 20
for _ in range(3):
    algorithm.training_step()
""")
    done = python("-m", "skate", "run", program)
    assert (done.stdout, done.stderr) == ("True False\n", "")


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_oldest_gymnasium_that_the_extra_allows(tmp_path, monkeypatch):
    (oldest,) = re.findall(r"gymnasium>=([\d.]+)", (ROOT / "pyproject.toml").read_text())
    python("-m", "pip", "install", "--no-deps", "--target", tmp_path, f"gymnasium=={oldest}")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert python("-c", "import gymnasium; print(gymnasium.__version__)").stdout.startswith(oldest)
    files = [ROOT / f"tests/rllib/test_rllib_{name}.py" for name in ("environments", "checkpoints")]
    python("-m", "pytest", "--basetemp", tmp_path / "tests", *files)


@pytest.mark.slow
def test_the_example_learns():
    assert float(python(ROOT / "examples/rllib/cartpole.py").stdout.split()[-1]) >= 200
