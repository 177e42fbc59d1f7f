"""What is shown of a cluster over time, and draining its nodes."""

import functools
import os
import pickle
import signal
import threading
import time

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


def counts(name):
    return state.summarize_tasks()["cluster"]["summary"].get(name, {}).get("state_counts")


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
    assert counts("apply") == {"FINISHED": 2}


def test_drained_nodes_own_references_stay_readable_and_are_freed_after_the_last(start_cluster):
    cluster = start_cluster(0, 2)
    theirs = ray.put("the driver's")

    def make(refs):
        inner = ray.put([ray.put(np.arange(MIB)), refs[0]])
        return [ray.put("small"), ray.put([inner]), apply.remote(abs, -7)]

    small, nested, result = get(apply.remote(make, [theirs]))
    del theirs
    with Reader(cluster.address) as reader:
        drain(reader, cluster.nodes[1].node_id)
    cluster.add_node()
    time.sleep(2.5)  # The head has looked twice for what it can free.
    assert get([apply.remote(str.upper, small), result]) == ["SMALL", 7]
    large, theirs = get(get(nested)[0])
    assert (get(apply.remote(len, large)), get(theirs)) == (MIB, "the driver's")
    del small, nested, result, large, theirs

    def is_store_empty():
        free, total = ray.available_resources(), ray.cluster_resources()
        return free["object_store_memory"] == total["object_store_memory"]

    wait_until(is_store_empty, "the copies are freed")


def test_results_that_the_head_has_already_need_no_room_there(start_cluster):
    cluster = start_cluster({"num_cpus": 0, "object_store_memory": 100 * MIB}, 1)
    large = apply.remote(np.ones, 70 * MIB, np.uint8)
    assert get(large)[-1] == 1
    with Reader(cluster.address) as reader:
        wait_until(lambda: idle_seconds(reader, cluster.nodes[1].node_id), "it is idle")
        assert reader.drain(cluster.nodes[1].node_id) == ""


def test_call_that_a_finished_task_left_behind_survives_a_drain(start_cluster, gate, runs):
    cluster = start_cluster({"num_cpus": 0, "resources": {"head": 1}}, 1)
    node, on_head = cluster.nodes[1].node_id, apply.options(num_cpus=0, resources={"head": 0.1})
    late = on_head.remote(gate.pass_through)
    get(apply.remote(lambda: on_head.remote(runs.write, late) and None))
    with Reader(cluster.address) as reader:
        wait_until(lambda: idle_seconds(reader, node), "it is idle")
        assert "calls are unfinished" in reader.drain(node)
        gate.open()
        drain(reader, node)
    assert len(runs.read()) == 1


def test_reference_that_was_pickled_by_hand_survives_a_drain(spare):
    reader, node = spare
    pickled = get(apply.remote(lambda refs: ray.cloudpickle.dumps(refs[0]), [ray.put("kept")]))
    wait_until(lambda: idle_seconds(reader, node), "it is idle")
    assert "references" in reader.drain(node)
    assert get(pickle.loads(pickled)) == "kept"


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
    rows = functools.partial(state.list_tasks, filters=[("job_id", "=", job.job_id)], limit=5000)
    wait_until(lambda: 990 < len(rows()) <= 1000, "few rows are left")
    tasks = rows()
    assert ["ZeroDivisionError" in t.error_message for t in tasks if t.name == "doomed"] == [True]
    summary = state.summarize_tasks()["cluster"]["summary"]
    assert summary["fine"]["state_counts"] == {"FINISHED": 3000}
    cluster.kill_control()
    cluster.restart_control()
    assert state.get_job(job.job_id) == job


def test_job_that_ends_at_once_is_counted_rightly(start_cluster, start_driver):
    cluster = start_cluster(3)
    source = """
        import sys, time
        import skate as ray

        ray.init(sys.argv[1])
        stuck = ray.remote(lambda x: x).options(name="stuck", resources={"absent": 1})
        refs = [stuck.remote(1) for _ in range(10_500)]
        slow, quick = (ray.remote(lambda t: time.sleep(t)).options(name=n) for n in "sq")
        ray.get(ray.remote(lambda: ray.get(slow.remote(0.6)) or ray.get(quick.remote(0))).remote())
    """
    start_driver(source, cluster.address).finish()
    expected = [{"FINISHED": 1}, {"FINISHED": 1}, {"FAILED": 10_500}]
    wait_until(lambda: [*map(counts, ("s", "q", "stuck"))] == expected, "all are counted")


def test_detached_actors_call_outlives_its_job(start_cluster, start_driver, gate):
    cluster = start_cluster(2)
    source = """
        import sys, time
        import skate as ray
        from support import Gate

        @ray.remote
        class Lasting:
            def begin(self, gate):
                self.ref = ray.remote(lambda: gate.pass_through()).options(name="long").remote()

        ray.init(sys.argv[1])
        actor = Lasting.options(name="lasting", lifetime="detached").remote()
        ray.get(actor.begin.remote(Gate(sys.argv[2])))
        time.sleep(0.4)
    """
    start_driver(source, cluster.address, gate._flag.with_suffix("")).finish()
    wait_until(lambda: state.list_jobs(filters=[("status", "!=", "RUNNING")]), "it ends")
    wait_until(lambda: counts("long") == {"RUNNING": 1}, "it runs on")
    gate.open()
    wait_until(lambda: counts("long") == {"FINISHED": 1}, "it is counted once")


def test_only_results_that_a_crash_loses_count_as_lost_until_they_are_made_again(start_cluster):
    cluster = start_cluster(0, 1)
    make = apply.options(max_retries=1)
    copied, lost = make.remote(np.ones, MIB), make.remote(np.ones, MIB)
    get(copied)
    wait_all([lost])
    assert counts("apply") == {"FINISHED": 2}
    cluster.remove_node(cluster.nodes[1], allow_graceful=False)
    wait_until(lambda: counts("apply") == {"FINISHED": 1, "LOST": 1}, "one is lost")
    cluster.add_node(num_cpus=1)
    get([apply.options(name="warm").remote(np.ones, 1)])
    assert get(lost)[0] == 1
    assert counts("apply") == {"FINISHED": 2}
    assert state.get_task(lost).attempt_number == 1


def test_head_that_is_away_is_an_error_in_time(start_cluster):
    cluster = start_cluster(1)
    cluster.kill_control()
    began = time.monotonic()
    with pytest.raises(state.ServerUnavailable):
        state.list_tasks(timeout=0.2)
    assert time.monotonic() - began < 10
    cluster.restart_control()
    assert len(state.list_nodes()) == 1


def test_silent_process_is_an_error_and_not_a_shorter_list(start_runtime):
    start_runtime()
    pid = get(apply.remote(os.getpid))
    os.kill(pid, signal.SIGSTOP)
    try:
        with pytest.raises(state.RayStateApiException, match=str(pid)):
            state.summarize_objects()
    finally:
        os.kill(pid, signal.SIGCONT)
