"""A Ray Tune program, whose output is the same on Ray, on skate, and on skate's Tune over Ray."""

import json
import os
import sys
import tempfile
from pathlib import Path

if os.environ.get("SKATE_ENGINE"):
    from skate import tune
    from skate.tune.schedulers import ASHAScheduler
else:
    from ray import tune
    from ray.tune.schedulers import ASHAScheduler

import ray


def climb(config, offset):
    start = 0
    if checkpoint := tune.get_checkpoint():
        with checkpoint.as_directory() as folder:
            start = int(Path(folder, "step").read_text())
    for step in range(start + 1, 99):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "step").write_text(str(step))
            metrics = {"score": config["x"] * step + offset, "nested": {"step": step}}
            tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))
        if (config["x"], step) == (3, 2):
            os._exit(1)


class Divider(tune.Trainable):
    def step(self):
        return {"score": 12 // self.config["x"] * (self.iteration + 1)}

    def save_checkpoint(self, checkpoint_dir):
        return {}


def show(results):
    for result in results:
        checkpoint = result.checkpoint and Path(result.checkpoint.path).name
        wanted = ("score", "training_iteration", "done")
        facts = [result.metrics.get(name) for name in wanted]
        failed = isinstance(result.error, ZeroDivisionError)
        print("trial", json.dumps([result.config["x"], *facts, checkpoint, failed]))


ray.init("local", num_cpus=2, include_dashboard=False, log_to_driver=False)
results = tune.Tuner(
    tune.with_parameters(climb, offset=100),
    param_space={"x": tune.grid_search([3, 1])},
    tune_config=tune.TuneConfig(
        metric="score", mode="max", scheduler=ASHAScheduler(max_t=4), max_concurrent_trials=1
    ),
    run_config=tune.RunConfig(
        storage_path=sys.argv[1], failure_config=tune.FailureConfig(max_failures=1), verbose=0
    ),
).fit()
show(results)
print("trial", list(results.get_best_result().metrics_dataframe["nested/step"]))

divider = tune.with_resources(Divider, tune.PlacementGroupFactory([{"CPU": 1}, {"CPU": 1}]))
results = tune.Tuner(
    divider,
    param_space={"x": tune.grid_search([4, 0])},
    run_config=tune.RunConfig(storage_path=sys.argv[1], stop={"score": 6}, verbose=0),
).fit()
show(results)
show([tune.Tuner.restore(results.experiment_path, divider).get_results()[0]])
