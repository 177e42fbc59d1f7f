"""Training between hosts in network namespaces: the head on host 1, and a worker on 2 and on 3."""

import os

import pytest
from cluster.test_hosts import network  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

PROGRAM = f"""
sys.path.append({os.path.dirname(__file__)!r})
import psutil, train_models
from skate import train
from skate.train.torch import TorchTrainer
from train_loops import fit

def listening():
    return {{s.laddr.ip for s in psutil.Process().net_connections() if s.status == "LISTEN"}}

def before_step(*place):
    assert listening() == {{ray.util.get_node_ip_address()}}
    if place == (1, 2, 1) and runs.write(ray.util.get_node_ip_address()) == 1:
        time.sleep(600)

class Watcher(train.UserCallback):
    def after_exception(self, run_context, worker_exceptions):
        print("lost", *worker_exceptions, *map(type, worker_exceptions.values()))

def lose_a_host():
    wait_until(runs.read, "a worker has reached the middle", timeout=200)
    host = int(runs.read()[0][-1])
    # Its peer hears of it at once, and the head only from its silence.
    network.filter(host, "ip saddr 192.0.2.1 drop", "ip daddr 192.0.2.1 drop")
    network.kill(host)

import threading
runs = Journal(network.folder / "runs")
threading.Thread(target=lose_a_host, daemon=True).start()
result = fit(
    train_models.loop, network.folder, 2, TorchTrainer, {{"before_step": before_step}},
    {{"placement_strategy": "STRICT_SPREAD"}},
    failure_config=train.FailureConfig(1), callbacks=[Watcher()],
)
train_models.assert_weights_of_one_process(result.checkpoint)
print("went on from", result.metrics["first"])
print("on one node", *fit(listening, network.folder, 2, TorchTrainer).return_value)
"""


def test_a_host_that_falls_silent_is_the_cause_and_costs_one_restart(network, monkeypatch):  # noqa: F811
    # Each of the four hosts imports torch.
    monkeypatch.setattr("namespaces.PATIENCE", 90)
    network.start(1, "--num-cpus=0")
    for host in (2, 3, 4):
        network.start(host)
    assert network.drive(PROGRAM).splitlines() == [
        "lost 1 <class 'skate.exceptions.ActorDiedError'>",
        "went on from 2",
        "on one node 127.0.0.1",
    ]
