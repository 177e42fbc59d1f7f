"""Short trials of ten reports each, from `Tuner(...)` to checked results, with all their logs."""

import tempfile
import time

import ray
from measure import CPUS, SECONDS, mean_round_seconds, run_cases
from ray import tune

REPORTS = 10


def objective(config):
    for step in range(1, REPORTS + 1):
        tune.report({"score": config["x"] * step})


def search(trials, **settings):
    """Return the seconds for each trial."""
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        results = tune.Tuner(
            objective,
            param_space={"x": tune.uniform(0, 1)},
            tune_config=tune.TuneConfig(metric="score", mode="max", num_samples=trials, **settings),
            run_config=tune.RunConfig(storage_path=folder, verbose=0),
        ).fit()
        assert len(results) == trials and results.num_errors == 0
        for result in results:
            assert result.metrics["score"] == result.config["x"] * REPORTS
        assert results.get_best_result().config["x"] == max(r.config["x"] for r in results)
        return (time.perf_counter() - start) / trials


def mean_of_searches(trials, **settings):
    figures = []
    mean_round_seconds(lambda: figures.append(search(trials, **settings)), 2 * SECONDS)
    return sum(figures) / len(figures)


def tune_fresh():
    return mean_of_searches(20)


def tune_reuse():
    return mean_of_searches(300, reuse_actors=True)


def tune_slowdown():
    return search(10_000, reuse_actors=True) / search(1_000, reuse_actors=True)


if __name__ == "__main__":
    ray.init(num_cpus=CPUS, include_dashboard=False, log_to_driver=False)
    search(CPUS)
    run_cases(tune_fresh, tune_reuse, tune_slowdown)
    ray.shutdown()
