"""What is shown of a cluster over time, and draining its nodes."""

import os
import signal
import threading

import numpy as np
import pytest
from support import MIB, get, wait_all, wait_for_exit, wait_until

import skate as ray
from skate.state.reader import Reader
from skate.util import state


@pytest.fixture
def spare(start_cluster):
    """A reader, and the one node besides the head that has CPUs."""
    cluster = start_cluster(0, 2)
    with Reader(cluster.address) as reader:
        yield reader, cluster.nodes[1].node_id


@ray.remote(max_retries=0)
def apply(function, *arguments):
    return function(*arguments)


def drain(reader, node):
    wait_until(lambda: not reader.drain(node), "the node is drained")


def idle_seconds(reader, node):
    return next(each.idle_seconds for each in reader.load().nodes if each.info.id == node)


def test_drained_node_leaves_its_results_readable(spare):
    reader, node = spare
    large, small = apply.remote(np.arange, MIB), apply.remote(abs, -1)
    wait_all([large, small])
    pid = next(each.info.pid for each in reader.load().nodes if each.info.id == node)
    drain(reader, node)
    wait_for_exit(pid)
    assert state.get_node(node).state_message == "It was drained."
    assert (get(large)[-1], get(small)) == (MIB - 1, 1)


def test_node_is_not_drained_while_anything_depends_on_it(spare, gate):
    reader, node = spare
    running = apply.remote(gate.pass_through)
    gate.wait_for_arrivals()
    assert reader.drain(node) == "has tasks"
    gate.open()
    get(running)

    actor = ray.remote(num_cpus=1)(type("Idle", (), {})).remote()
    get(actor.__ray_ready__.remote())
    assert (reader.drain(node), idle_seconds(reader, node)) == ("has an actor", 0)
    del actor

    (nested,) = get(apply.remote(lambda: [ray.put("made there")]))
    wait_until(lambda: "references" in reader.drain(node), "only the reference is in the way")
    assert get(nested) == "made there"
    del nested
    wait_until(lambda: idle_seconds(reader, node) > 0.2, "it has been idle")
    drain(reader, node)
    assert reader.drain(ray.get_runtime_context().get_node_id()) == "is the head"


def test_tasks_without_retries_survive_drains_that_race_with_them(start_cluster):
    cluster = start_cluster(1, 1, 1, 1)
    spread = apply.options(scheduling_strategy="SPREAD")

    def drain_all():
        with Reader(cluster.address) as reader:
            for node in cluster.nodes[1:]:
                drain(reader, node.node_id)

    get([spread.remote(abs, 1) for _ in range(20)])
    draining = threading.Thread(target=drain_all)
    draining.start()
    while draining.is_alive():
        assert get([spread.remote(abs, -i) for i in range(3)]) == [0, 1, 2]
        draining.join(0.05)
    assert [node["Alive"] for node in ray.nodes()].count(True) == 1


def test_ended_job_leaves_a_record_and_its_failures(start_cluster, start_driver):
    cluster = start_cluster(2)
    source = """
        import sys
        import skate as ray

        ray.init(sys.argv[1])
        fine = ray.remote(lambda: 1).options(name="fine")
        ray.wait([ray.remote(lambda: 1 / 0).options(name="doomed").remote()])
        ray.get([fine.remote() for _ in range(3000)])
    """
    start_driver(source, cluster.address).finish()
    (job,) = wait_until(lambda: state.list_jobs(filters=[("status", "!=", "RUNNING")]), "it ends")
    assert "program.py" in job.entrypoint and job.start_time <= job.end_time
    tasks = state.list_tasks(filters=[("job_id", "=", job.job_id)], limit=5000)
    assert 990 < len(tasks) <= 1000
    assert ["ZeroDivisionError" in t.error_message for t in tasks if t.name == "doomed"] == [True]
    summary = state.summarize_tasks()["cluster"]["summary"]
    assert summary["fine"]["state_counts"] == {"FINISHED": 3000}
    cluster.kill_control()
    cluster.restart_control()
    assert state.get_job(job.job_id) == job


def test_silent_process_is_an_error_and_not_a_shorter_list(start_runtime):
    start_runtime()
    pid = get(apply.remote(os.getpid))
    os.kill(pid, signal.SIGSTOP)
    try:
        with pytest.raises(state.RayStateApiException, match=str(pid)):
            state.list_objects()
    finally:
        os.kill(pid, signal.SIGCONT)
