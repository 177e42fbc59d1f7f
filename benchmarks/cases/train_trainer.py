"""`TorchTrainer` with two workers, on a runtime that is already up."""

import functools
import tempfile
import time

import ray
import ray.train.torch
from measure import CPUS, run_cases
from process_tree import wait_until_quiet
from ray.train import RunConfig, ScalingConfig
from ray.train.collective import broadcast_from_rank_zero
from train_network import WORKERS, seconds_per_step, stepper

REPORT_SECONDS = 1


def fit(loop):
    """Return when `fit` was called, and what the loop returned."""
    wait_until_quiet()
    with tempfile.TemporaryDirectory() as folder:
        trainer = ray.train.torch.TorchTrainer(
            loop,
            scaling_config=ScalingConfig(num_workers=WORKERS),
            run_config=RunConfig(storage_path=folder),
        )
        return time.monotonic(), trainer.fit().return_value


def first_step():
    stepper(ray.train.torch.prepare_model)()
    return time.monotonic()


def step_then_report():
    stepped, rounds, batch = first_step(), 0, 2
    ray.train.report({"loss": 1.0})
    start = time.monotonic()
    while batch:
        for _ in range(batch):
            ray.train.report({"loss": 1.0})
        rounds, elapsed = rounds + batch, time.monotonic() - start
        batch = broadcast_from_rank_zero(rounds * (elapsed < REPORT_SECONDS))
    return stepped, elapsed / rounds


@functools.cache
def first_fit():
    called, (stepped, report_seconds) = fit(step_then_report)
    return stepped - called, report_seconds


def train_first_step():
    return first_fit()[0]


def train_next_fit():
    first_fit()
    called, stepped = fit(first_step)
    return stepped - called


def train_report():
    return first_fit()[1]


def train_step():
    return fit(lambda: seconds_per_step(ray.train.torch.prepare_model))[1]


if __name__ == "__main__":
    ray.init(num_cpus=CPUS)
    run_cases(train_first_step, train_next_fit, train_report, train_step)
