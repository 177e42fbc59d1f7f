"""Killed drivers and lost nodes, with storage on a disk and on a real S3 server."""

import shutil
import signal
import socket
import subprocess
import threading
from collections import Counter
from pathlib import Path

import pytest
from support import Gate, require, wait_for_exit, wait_until
from tune_support import fit, report_state, state_in

import skate as ray
from skate import tune

LONG = 240

EXPERIMENT = """
    import json, sys, time
    sys.path.append(sys.argv[1])
    from support import Gate, Journal
    from tune_support import report_state, state_in
    import skate as ray
    from skate import tune
    from skate.tune.schedulers import ASHAScheduler

    storage, steps, gate = sys.argv[2], Journal(sys.argv[3]), Gate(sys.argv[4])

    class Listed(tune.search.Searcher):
        def __init__(self):
            super().__init__()
            self.left, self.told = [3, 1, 4, 2], []

        def suggest(self, trial_id):
            return {"x": self.left.pop(0), "told": list(self.told)}

        def on_trial_complete(self, trial_id, result=None, error=False):
            self.told.append(result["score"])

    def train(config):
        for step in range(state_in(tune.get_checkpoint(), 0) + 1, 99):
            if (config["x"], step) == (4, 3):
                gate.pass_through()
            steps.write(f"{config['x']}.{step}")
            report_state({"score": config["x"] * step}, step)

    ray.init(address="local", num_cpus=2)
    if tune.Tuner.can_restore(f"{storage}/exp"):
        tuner = tune.Tuner.restore(f"{storage}/exp", train)
    else:
        keeping = tune.CheckpointConfig(num_to_keep=2)
        tuner = tune.Tuner(
            train,
            tune_config=tune.TuneConfig("max", "score", Listed(), ASHAScheduler(max_t=4), 4, 1),
            run_config=tune.RunConfig("exp", storage, checkpoint_config=keeping, log_to_file=True),
        )
    results = tuner.fit()
    if gate.is_open():
        print("curves", [list(result.metrics_dataframe["score"]) for result in results])
        print("told", results[3].config["told"])
        kept = tune.Result.from_path(results[2].path).best_checkpoints
        print("kept", [state_in(checkpoint) for checkpoint, _ in kept])
"""


def check_recovery(start_driver, storage, runs, tmp_path, gate, ending):
    def start():
        return start_driver(
            EXPERIMENT, Path(__file__).parent, storage, runs.path, tmp_path / "gate"
        )

    first = start()
    wait_until(
        lambda: gate.arrivals() or first.process.poll() is not None, "the third trial waits", LONG
    )
    first.process.send_signal(ending)
    first.finish(0 if ending == signal.SIGINT else -ending)
    wait_until(lambda: not first.processes(), "its workers have ended")
    gate.open()
    output = start().finish(timeout=LONG).stdout
    # The last trial is stopped at once only if ASHA remembers the first three.
    assert "curves [[3, 6, 9, 12], [1], [4, 8, 12, 16], [2]]" in output
    assert "told [12, 1, 16]" in output and "kept [3, 4]" in output
    assert " ".join(runs.read()) == "3.1 3.2 3.3 3.4 1.1 4.1 4.2 4.3 4.4 2.1"


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_restore_repeats_nothing_and_forgets_nothing(start_driver, runs, tmp_path, gate, ending):
    check_recovery(start_driver, tmp_path / "storage", runs, tmp_path, gate, ending)


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    require(shutil.which("weed"), "weed, from conda-forge's seaweedfs")
    import s3fs

    flags = [
        f"-{part}.port{kind}"
        for part in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    ports = free_ports(len(flags))
    endpoint = f"http://127.0.0.1:{ports[0]}"
    settings = {"ENDPOINT_URL": endpoint, "ACCESS_KEY_ID": "id", "SECRET_ACCESS_KEY": "secret"}
    for name, value in (settings | {"EC2_METADATA_DISABLED": "true"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    (folder := tmp_path / "weed").mkdir()
    command = ["weed", "server", "-s3", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    command += ["-master.volumeSizeLimitMB=16", "-volume.max=100", "-master.telemetry=false"]
    command += [f"-{part}.localSocket={part}.sock" for part in ("s3", "filer")]
    command += ["-s3.port.iceberg=0", *map("{}={}".format, flags, ports)]
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)

    def takes_a_file():
        assert server.poll() is None, (folder / "log").read_text()
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", ports[0])):
                return False
        filesystem = s3fs.S3FileSystem(skip_instance_cache=True)
        filesystem.mkdir("experiments")
        filesystem.pipe_file("experiments/probe", b"ready")
        return True

    try:
        wait_until(takes_a_file, "the S3 server is ready", LONG)
        yield "s3://experiments/a [b]"
    finally:
        server.kill()
        server.wait()


@pytest.mark.slow
@pytest.mark.timeout(3 * LONG)
def test_restore_from_s3(start_driver, bucket, runs, tmp_path, gate):
    check_recovery(start_driver, bucket, runs, tmp_path, gate, signal.SIGKILL)


CHURN = """
    import sys
    sys.path.append(sys.argv[1])
    from support import Journal
    from tune_support import report_state, state_in
    import skate as ray
    from skate import tune

    storage, committed = sys.argv[2], Journal(sys.argv[3])

    def train(config):
        for step in range(state_in(tune.get_checkpoint(), 0) + 1, 5):
            report_state({"score": step}, step)
            committed.write(f"{config['x']}.{step}")

    ray.init(address="local", num_cpus=3)
    results = tune.run(
        train, config={"x": tune.grid_search(range(40))}, name="exp", storage_path=storage,
        keep_checkpoints_num=1, resume="AUTO", verbose=0,
    )
    assert [trial.config["x"] for trial in results.trials] == list(range(40))
    for trial in results.trials:
        assert state_in(trial.checkpoint) == 4
        assert list(results.trial_dataframes[trial.trial_id]["score"]) == [1, 2, 3, 4]
        assert len([name for name in trial.folder.names() if "checkpoint" in name]) == 2
"""


@pytest.mark.slow
@pytest.mark.timeout(3 * LONG)
def test_kills_at_any_moment_lose_no_committed_step(start_driver, runs, tmp_path):
    def start():
        return start_driver(CHURN, Path(__file__).parent, tmp_path / "storage", runs.path)

    def kill_after(count):
        driver = start()
        wait_until(lambda: len(runs.read()) >= count or driver.stderr, "the steps are done", LONG)
        driver.close()
        assert not driver.stderr

    for count in (1, 22, 47, 70, 101):
        kill_after(count)
    start().finish(timeout=LONG)
    assert max(Counter(runs.read()).values()) == 1


OUTLIVED = """
    import os, sys
    sys.path.append(sys.argv[1])
    from support import Gate
    from tune_support import Adder, fit
    import skate as ray
    from skate import tune

    old, new = Gate(sys.argv[3]), Gate(sys.argv[4])

    class Slow(Adder):
        def step(self):
            if self.iteration == 1:
                (new if old.arrivals() else old).pass_through()
            return super().step()

    ray.init(sys.argv[5])
    if old.arrivals():
        tune.Tuner.restore(f"{sys.argv[2]}/exp", tune.durable(Slow)).fit()
    else:
        fit(tune.durable(Slow), sys.argv[2], stop={"training_iteration": 2})
"""


@pytest.mark.slow
def test_a_step_that_outlives_its_driver_stores_nothing(start_cluster, start_driver, tmp_path):
    old, new = Gate(tmp_path / "old"), Gate(tmp_path / "new")
    arguments = (Path(__file__).parent, tmp_path, tmp_path / "old", tmp_path / "new")
    address = start_cluster(2).address
    first = start_driver(OUTLIVED, *arguments, address)
    [leftover] = old.wait_for_arrivals()
    first.process.kill()
    first.process.wait()
    second = start_driver(OUTLIVED, *arguments, address)
    new.wait_for_arrivals()
    old.open()
    wait_for_exit(leftover)
    new.open()
    second.finish()
    names = sorted(path.name for path in tmp_path.glob("exp/*/checkpoint_*"))
    assert names == ["checkpoint_000000", "checkpoint_000001"]


def test_a_trial_outlives_its_node_without_being_charged(start_cluster, tmp_path, runs, gate):
    def train(config):
        for step in range(state_in(tune.get_checkpoint(), 0) + 1, 3):
            if step == 2:
                gate.pass_through()
            runs.write(ray.get_runtime_context().get_node_id())
            report_state({"score": step}, step)

    def replace_node():
        gate.wait_for_arrivals()
        cluster.remove_node(cluster.nodes[1], allow_graceful=False)
        cluster.add_node(num_cpus=1)
        gate.open()

    cluster = start_cluster(0, 1)
    (thread := threading.Thread(target=replace_node)).start()
    [result] = fit(train, tmp_path)
    thread.join()
    assert result.error is None and list(result.metrics_dataframe["score"]) == [1, 2]
    assert len(set(runs.read())) == len(runs.read()) == 2
