"""What the monitor and the owners of work do when a node dies, and when one only pauses."""

import os
import signal
import time

import pytest
from drills import Counter, crash, here, hold, ids, living, make, on, summary, where
from support import available, get, stays_pending, wait_all, wait_for_exit, wait_until

import skate as ray
from skate import exceptions
from skate.util.task_table import Subscription, get_task


def test_lost_task_runs_again_elsewhere_or_fails_if_it_may_not(start_cluster, gate):
    cluster = start_cluster(1, 2)
    node = cluster.nodes[1]
    again, once = [on(node, hold, True, max_retries=n).remote(gate) for n in (1, 0)]
    pids = gate.wait_for_arrivals(2)
    crash(cluster, node)
    for pid in pids:
        wait_for_exit(pid)
    gate.open()
    assert get(again) == here()
    with pytest.raises(exceptions.NodeDiedError, match=node.node_id):
        get(once)
    assert ray.cluster_resources()["CPU"] == 1


def test_tasks_that_waited_with_their_caller_are_not_charged_a_retry(start_cluster, gate):
    cluster = start_cluster(1, 1)
    node = cluster.nodes[1]
    running = on(node, hold, True).remote(gate)
    gate.wait_for_arrivals()
    # Until a heartbeat shows the CPU taken, control offers it, and more tasks would be sent there.
    wait_until(
        lambda: "CPU" not in ray.util.cluster_load()["nodes"][node.node_id]["free"],
        "control knows that the node is busy",
    )
    queued = [on(node, where, True, max_retries=0).remote() for _ in range(20)]
    assert stays_pending(*queued)
    crash(cluster, node)
    gate.open()
    wait_all([running, *queued])
    # One may have been queueing on the node itself, and nobody can know that it had not started.
    assert sum(ref.future().exception() is not None for ref in queued) <= 1


def test_call_made_after_an_actors_node_died_reaches_its_successor(start_cluster):
    cluster = start_cluster(1, 1)
    actor = on(cluster.nodes[1], Counter, True, max_restarts=1).remote()
    get(actor.add.remote())
    crash(cluster, cluster.nodes[1])
    assert get(actor.add.remote()) == 1


def test_driver_whose_node_dies_gets_errors_and_its_job_ends(start_cluster):
    head, other = start_cluster(1, 1).nodes
    actor = on(other, Counter).remote()
    pid = get(actor.pid.remote())
    head.kill_raylet()
    with pytest.raises(exceptions.LocalRayletDiedError):
        get(actor.add.remote())
    wait_for_exit(pid)


def test_work_tied_to_a_dead_node_fails(start_cluster, gate):
    cluster = start_cluster(1, 1)
    node = cluster.nodes[1]
    actor, ref = on(node, Counter, max_restarts=-1).remote(), on(node, hold).remote(gate)
    get(actor.add.remote())
    gate.wait_for_arrivals()
    crash(cluster, node)
    with pytest.raises(exceptions.TaskUnschedulableError):
        get(ref)
    with pytest.raises(exceptions.ActorUnschedulableError):
        get(actor.add.remote())


def test_actors_restart_elsewhere_with_their_arguments_or_die(start_cluster, gate):
    cluster = start_cluster(1, 1)
    node = cluster.nodes[1]
    phoenix = on(node, Counter, True, max_restarts=1, max_task_retries=1).remote(ray.put(10))
    mortal = on(node, Counter).remote()
    get([phoenix.add.remote(), mortal.add.remote()])
    refs = [phoenix.run.remote(gate.pass_through), *[phoenix.add.remote() for _ in range(3)]]
    gate.wait_for_arrivals()
    crash(cluster, node)
    gate.open()
    assert get([*refs, phoenix.where.remote()]) == [None, 11, 12, 13, here()]
    with pytest.raises(exceptions.ActorDiedError, match=node.node_id):
        get(mortal.add.remote())


def test_stream_goes_on_where_it_was_without_repeating_items(start_cluster, gate):
    @ray.remote
    def items():
        yield from range(3)
        gate.pass_through()
        yield from range(3, 6)

    cluster = start_cluster(1, 1)
    stream = on(cluster.nodes[1], items, True).remote()
    first = [get(next(stream)) for _ in range(3)]
    crash(cluster, cluster.nodes[1])
    gate.open()
    assert first + get(list(stream)) == list(range(6))


def test_what_a_dead_node_owned_elsewhere_is_ended_and_freed(start_cluster, gate):
    def spawn(node):
        child = on(node, Counter, num_cpus=1).remote()
        return child, get(child.pid.remote()), on(node, hold).remote(gate)

    cluster = start_cluster(0, 1, 2)
    _, doomed, other = cluster.nodes
    parent = on(doomed, Counter).remote()
    child, pid, unfinished = get(parent.run.remote(spawn, other.node_id))
    gate.wait_for_arrivals()
    crash(cluster, doomed)
    with pytest.raises(exceptions.OwnerDiedError):
        get(unfinished)
    wait_for_exit(pid)
    with pytest.raises(exceptions.ActorDiedError):
        get(child.add.remote())
    wait_until(lambda: available("CPU") == 2, "the other node is idle")


def test_monitor_marks_lost_what_the_node_ran_or_alone_held(start_cluster, gate, capfd):
    cluster = start_cluster(1, 2, 1)
    _, doomed, other = cluster.nodes
    only, copied = on(doomed, make).remote(1), on(doomed, make).remote(2)
    small = on(doomed, where).remote()
    get([small, on(other, summary).remote(copied)])
    ray.wait([only], fetch_local=False)
    running, elsewhere = [on(node, hold, True).remote(gate) for node in (doomed, other)]
    for ref in (running, elsewhere):
        wait_until(lambda ref=ref: get_task(ref.task_id()).state == "RUNNING", "the task runs")

    lost = []
    with Subscription(state="LOST") as subscription:
        crash(cluster, doomed)
        wait_until(lambda: lost.extend(subscription.poll(0.1)) or len(lost) >= 2, "two are lost")
    assert {(record.task_id, record.node_id) for record in lost} == {
        (ref.task_id().hex(), None) for ref in (running, only)
    }
    states = [get_task(ref.task_id()).state for ref in (only, copied, small, elsewhere)]
    assert states == ["LOST", "FINISHED", "FINISHED", "RUNNING"]
    assert (
        f"LOST for the node {doomed.node_id}: 1 unfinished tasks, and 1 " in capfd.readouterr().err
    )

    gate.open()
    get(running)
    record = get_task(running.task_id())
    assert (record.state, record.attempt) == ("FINISHED", 1)


def test_node_that_is_paused_for_five_seconds_is_not_dead(start_cluster):
    cluster = start_cluster(1, 1)
    node = cluster.nodes[1]
    actor = on(node, Counter).remote()
    get(actor.add.remote())
    os.kill(node.pid, signal.SIGSTOP)
    ref = actor.add.remote()
    time.sleep(5)
    os.kill(node.pid, signal.SIGCONT)
    assert get(ref) == 2
    assert set(ray.util.cluster_load()["nodes"]) == ids(cluster.nodes)


def test_silent_node_is_declared_dead_and_stops_when_it_wakes(start_cluster, gate):
    cluster = start_cluster(1, 1, node_timeout=2)
    node = cluster.nodes[1]
    ref = on(node, hold, True).remote(gate)
    [worker] = gate.wait_for_arrivals()
    os.kill(node.pid, signal.SIGSTOP)
    gate.open()
    assert get(ref) == here()
    assert living() == {here()}
    os.kill(node.pid, signal.SIGCONT)
    wait_for_exit(node.pid)
    wait_for_exit(worker)
    assert living() == {here()}
