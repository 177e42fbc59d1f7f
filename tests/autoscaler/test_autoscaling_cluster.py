"""The real autoscaler, with real nodes."""

import json
import os
import re
import subprocess
import sys
import time

import psutil
import pytest
from support import MIB, MOMENT, get, is_running, kill, wait_all, wait_until

import skate as ray
from skate.autoscaler.records import read_report, read_request
from skate.autoscaler.sdk import request_resources
from skate.cluster_utils import AutoscalingCluster
from skate.state.reader import Reader
from skate.util import placement_group, remove_placement_group

TYPES = {"cpu": {"resources": {"CPU": 2}}, "gpu": {"resources": {"CPU": 2, "GPU": 1}}}


@pytest.fixture
def start():
    clusters = []

    def start(types=TYPES, idle=0.3, **settings):
        clusters.append(
            AutoscalingCluster({"CPU": 0}, types, idle_timeout_minutes=idle / 60, **settings)
        )
        clusters[-1].start()
        ray.init("auto")
        return clusters[-1]

    yield start
    for cluster in clusters:
        cluster.shutdown()


def workers(alive=True):
    nodes = (node for node in ray.nodes() if node["Alive"] or not alive)
    return sorted(filter(None, (node["Labels"].get("ray.io/node-group") for node in nodes)))


def report_of(cluster):
    with Reader(cluster.address) as reader:
        return wait_until(lambda: read_report(reader), "the autoscaler reports")


def status_of(cluster, *flags):
    command = [sys.executable, "-m", "skate", "status", "--address", cluster.address, *flags]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@ray.remote
def node_pid(gate=None):
    if gate:
        gate.pass_through()
    return psutil.Process().parent().ppid()


def test_the_cluster_grows_by_just_what_waits_and_shrinks_back_saying_why(start, gate, capfd):
    cluster = start()
    # Actors, since what tasks use is sampled, and a stalled node can make it seem more.
    actors = [ray.remote(num_cpus=1)(type("Idle", (), {})).remote() for _ in range(6)]
    get([actor.__ray_ready__.remote() for actor in actors])
    time.sleep(3 * MOMENT)
    assert workers(alive=False) == ["cpu"] * 3
    refs = [node_pid.remote(gate) for _ in range(2)]
    gate.wait_for_arrivals(2)
    gate.open()
    pids = set(get(refs))
    del actors
    wait_until(lambda: not any(map(is_running, pids)), "the idle nodes have ended")
    wait_until(lambda: not report_of(cluster).machines, "the report has no machines")
    text = status_of(cluster)
    assert "no room for" in text and "idle for over 0.3 s" in text
    assert json.loads(status_of(cluster, "--format=json"))["autoscaler"]["types"][0]["running"] == 0
    get(node_pid.remote())
    cluster.shutdown()
    assert not re.search("WARNING|No node can", capfd.readouterr().err)


def test_draining_loses_no_object_and_spares_a_node_with_an_actor(start):
    @ray.remote(num_gpus=0.6, num_cpus=0)
    class Keeper:
        def pid(self):
            return os.getpid()

    @ray.remote(num_cpus=2, max_retries=0)
    def make(size):
        return bytes([7]) * size

    start()
    [kept] = get(ray.remote(num_cpus=2)(lambda: [ray.put("made there")]).remote())
    large, small = make.remote(5 * MIB), make.remote(5)
    wait_until(lambda: len(ray.wait([large, small], num_returns=2, fetch_local=False)[0]), "done")
    keepers = [Keeper.remote(), Keeper.remote()]
    pids = get([keeper.pid.remote() for keeper in keepers])
    wait_until(lambda: workers() == ["gpu", "gpu"], "only the actors' nodes are left")
    assert get([large, small, kept]) == [bytes([7]) * 5 * MIB, bytes([7]) * 5, "made there"]
    time.sleep(3 * MOMENT)
    assert get([keeper.pid.remote() for keeper in keepers]) == pids
    del keepers
    wait_until(lambda: not workers(), "their nodes go too")


def test_tasks_that_race_with_draining_all_run_without_a_retry(start):
    start(idle=0)
    for pause in range(8):
        wait_all(refs := [node_pid.options(max_retries=0).remote() for _ in range(3)])
        assert all(get(refs))
        time.sleep(0.05 * pause)


def test_a_strictly_spread_group_gets_a_node_for_each_bundle(start):
    start()
    group = placement_group([{"CPU": 1}, {"CPU": 1}, {"GPU": 1}], "STRICT_SPREAD")
    get(group.ready())
    time.sleep(3 * MOMENT)
    assert workers(alive=False) == workers() == ["cpu", "cpu", "gpu"]
    remove_placement_group(group)
    wait_until(lambda: not workers(), "its nodes go")


def test_a_request_stands_through_restarts_until_it_is_withdrawn(start):
    cluster = start()
    request_resources(num_cpus=3, bundles=[{"GPU": 1}])
    wait_until(lambda: workers() == ["cpu", "gpu"], "the request is met")
    wait_until(lambda: report_of(cluster).decisions, "that is reported")
    cluster.restart_control()
    cluster.restart_autoscaler()
    restarted = time.time()
    wait_until(lambda: report_of(cluster).time > restarted, "the new autoscaler reports")
    time.sleep(3 * MOMENT)
    assert workers(alive=False) == workers() == ["cpu", "gpu"]
    assert "request_resources asks for" in report_of(cluster).decisions[0].reason
    request_resources()
    wait_until(lambda: not workers(), "the new autoscaler drains the old one's nodes")


def test_a_killed_node_is_replaced_while_control_comes_and_goes(start):
    cluster = start({"cpu": {"resources": {"CPU": 1}, "min_workers": 1}}, max_workers=1)
    first = get(node_pid.remote())
    cluster.kill_control()
    time.sleep(MOMENT)
    cluster.restart_control()
    assert get(node_pid.remote()) == first
    kill(first)
    second = get(node_pid.remote())
    assert second != first
    autoscaler = cluster.autoscaler_pid
    cluster.shutdown()
    assert not is_running(second) and not is_running(autoscaler)


def test_a_type_that_cannot_start_is_shown_and_another_is_used(start):
    broken = {"resources": {"CPU": 1, "object_store_memory": 1}}
    cluster = start({"broken": broken, "cpu": TYPES["cpu"]}, idle=60)
    assert get(node_pid.remote())
    unplaceable = node_pid.options(resources={"TPU": 1}).remote()
    wait_until(lambda: report_of(cluster).unmet, "the report explains the other task")
    text = status_of(cluster)
    assert "Backing off from broken for 5 s" in text and "object_store_memory is 1" in text
    assert "no node type can hold it" in text
    ray.cancel(unplaceable)


def test_nothing_outlives_a_program_that_is_killed(start_driver):
    driver = start_driver("""
        import time, skate
        from skate.cluster_utils import AutoscalingCluster
        AutoscalingCluster({"CPU": 0}, {"cpu": {"resources": {"CPU": 1}}}).start()
        skate.init("auto")
        print(skate.get(skate.remote(lambda: "ran").remote()), flush=True)
        time.sleep(60)
    """)
    driver.wait_for_output("ran")
    driver.process.kill()
    wait_until(lambda: not driver.processes(), "its processes end")


def test_a_bad_request_is_refused_and_leaves_the_last_one_standing(start):
    cluster = start(max_workers=0)
    request_resources(bundles=[{"CPU": 1}] * 2, bundle_label_selectors=[{"zone": "a"}] * 2)
    for error, arguments in [
        (TypeError, {"num_cpus": 1.5}),
        (ValueError, {"num_cpus": -1}),
        (TypeError, {"bundles": {"CPU": 1}}),
        (TypeError, {"bundles": [{"CPU": True}]}),
        (ValueError, {"bundles": [{"CPU": float("nan")}]}),
        (ValueError, {"bundle_label_selectors": [{"zone": "a"}]}),
        (ValueError, {"bundles": [{"CPU": 1}], "bundle_label_selectors": [{"zone": "in(a"}]}),
    ]:
        with pytest.raises(error):
            request_resources(**arguments)
    with Reader(cluster.address) as reader:
        [(shape, count)] = read_request(reader)
    assert (shape.selectors, count) == (((("zone", "a"),),), 2)
