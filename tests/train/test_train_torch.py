"""`TorchTrainer` on gloo."""

import os
import time

import psutil
import pytest
import torch
import torch.distributed as dist
import train_models
from train_loops import die, fit, rank

from skate import train
from skate.train.torch import TorchConfig, TorchTrainer, enable_reproducibility

pytestmark = pytest.mark.usefixtures("runtime")


def test_two_workers_learn_the_weights_of_one_process(tmp_path):
    result = fit(train_models.loop, tmp_path, trainer=TorchTrainer)
    train_models.assert_weights_of_one_process(result.checkpoint)
    assert type(result.metrics["loss"]) is float


def test_the_weights_are_the_same_after_a_worker_is_killed_within_an_epoch(tmp_path, runs):
    def before_step(*place):
        if place == (1, 2, 1) and runs.write() == 1:
            die()

    config, failures = {"before_step": before_step}, train.FailureConfig(1)
    result = fit(train_models.loop, tmp_path, 2, TorchTrainer, config, failure_config=failures)
    assert (len(runs.read()), result.metrics["first"]) == (2, 2)
    train_models.assert_weights_of_one_process(result.checkpoint)


def leave_the_group_and_then(fail):
    """As `finally: destroy_process_group()` does, which lets the peers raise first."""
    dist.destroy_process_group()
    time.sleep(0.5)
    fail()


@pytest.mark.parametrize(
    ("fail", "words"),
    [
        (die, "SIGKILL"),
        (lambda: torch.ones(2) @ torch.ones(3), "inconsistent"),
        (lambda: leave_the_group_and_then(lambda: 1 / 0), "ZeroDivisionError"),
        (lambda: leave_the_group_and_then(die), "SIGKILL"),
    ],
)
def test_the_cause_is_raised_and_not_its_echo_in_a_collective(tmp_path, fail, words):
    def loop():
        if rank() == 1:
            time.sleep(0.1)
            fail()
        dist.all_reduce(torch.ones(1))

    with pytest.raises(train.WorkerGroupError, match=words) as caught:
        fit(loop, tmp_path, 3, TorchTrainer)
    assert list(caught.value.worker_failures) == [1]


@pytest.mark.slow
def test_a_collective_that_one_rank_skips_times_out(tmp_path):
    def trainer(*args, **kwargs):
        return TorchTrainer(*args, **kwargs, torch_config=TorchConfig(timeout_s=10))

    with pytest.raises(train.WorkerGroupError, match=r"Rank 0(?s:.*)Timed out"):
        fit(lambda: rank() or dist.all_reduce(torch.ones(1)), tmp_path, 2, trainer)


def test_a_group_that_cannot_be_left_does_not_hold_up_the_result(tmp_path):
    def loop():
        train.torch.config._LEAVE_SECONDS = 0.1
        dist.destroy_process_group = lambda: time.sleep(600)
        return "done"

    assert fit(loop, tmp_path, 1, TorchTrainer).return_value == "done"


def test_a_loop_may_name_torchs_modules_of_settings(tmp_path):
    def loop():
        torch.backends.cudnn.benchmark = True
        return torch.backends.cudnn.benchmark

    assert fit(loop, tmp_path, 1, TorchTrainer).return_value


def test_a_group_on_one_node_listens_only_on_loopback(tmp_path):
    def loop():
        assert os.environ["NCCL_SOCKET_IFNAME"] == "lo"
        # What libraries do to find the store.
        next(dist.rendezvous("env://"))
        sockets = psutil.Process().net_connections()
        listening = {tuple(s.laddr) for s in sockets if s.status == psutil.CONN_LISTEN}
        return listening, (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))

    listening, master = fit(loop, tmp_path, trainer=TorchTrainer).return_value
    assert master in listening
    assert {ip for ip, _ in listening} == {"127.0.0.1"}


def test_workers_draw_alike_only_when_asked_to(tmp_path):
    def loop():
        drawn = [[None, None], [None, None]]
        dist.all_gather_object(drawn[0], float(torch.rand(1)))
        enable_reproducibility(7)
        dist.all_gather_object(drawn[1], float(torch.rand(1)))
        return [len(set(numbers)) for numbers in drawn]

    assert fit(loop, tmp_path, trainer=TorchTrainer).return_value == [2, 1]
