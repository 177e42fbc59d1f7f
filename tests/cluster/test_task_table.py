"""The task table records every task, takes conditional updates, and can be followed."""

import collections
import os
import time

import pytest
from drills import Counter, array, here, hold, ids, on, where
from support import MOMENT, get, wait_all, wait_until

import skate as ray
from skate.util.task_table import (
    Described,
    Reference,
    Subscription,
    UnknownTask,
    add_task,
    get_task,
    list_tasks,
    update_task,
)

pytestmark = pytest.mark.usefixtures("cluster")

QUEUED = "PENDING_NODE_ASSIGNMENT"


def in_state(ref, state):
    def look():
        return record if (record := get_task(ref.task_id())).state == state else None

    return wait_until(look, f"the task is {state}")


def move(record, old, new, attempt=0, **changes):
    return update_task(record.task_id, if_state=old, if_attempt=attempt, state=new, **changes)


def received(subscription, function, count):
    """Return a function's writes once there are so many, with any that follow at once."""
    records = []

    def read(timeout):
        records.extend(r for r in subscription.poll(timeout) if r.function == function)
        return len(records) >= count

    wait_until(lambda: read(0.1), f"{count} writes are delivered")
    read(MOMENT)
    return records


def test_an_actor_can_keep_its_calls_out_of_the_table():
    @ray.remote(num_cpus=0, enable_task_events=False)
    class Discreet:
        def answer(self):
            return 1

    answer = Discreet.remote().answer
    get([hidden := answer.remote(), shown := answer.options(enable_task_events=True).remote()])
    in_state(shown, "FINISHED")
    with pytest.raises(UnknownTask):
        get_task(hidden.task_id())


def test_record_holds_the_spec(cluster):
    @ray.remote(num_returns=2, num_cpus=0.5, resources={"b": 1}, name="nickname")
    def sample(*args, **kwargs):
        return 1, 2

    first, second = ray.put(1), ray.put(2)
    refs = sample.remote(7, first, "x" * 10_000, array(0), flag=True, other=second)
    get(refs)
    record = get_task(refs[0].task_id())
    assert record.task_id == refs[1].task_id().hex()
    assert (record.state, record.attempt, record.spillbacks) == ("FINISHED", 0, 0)
    assert record.node_id == cluster.nodes[1].node_id
    assert record.job_id == ray.get_runtime_context().get_job_id()
    assert (record.type, record.name) == ("NORMAL_TASK", "nickname")
    assert record.function.endswith("sample")
    assert record.args == [
        7,
        Reference(first.hex()),
        Described("str", 10_000),
        Described("ndarray"),
    ]
    assert record.kwargs == {"flag": True, "other": Reference(second.hex())}
    assert record.dependencies == [first.hex(), second.hex()]
    assert record.return_ids == [ref.hex() for ref in refs]
    assert record.resources == {"CPU": 0.5, "b": 1}


def test_children_name_their_parent_and_their_place_up_to_the_drivers_own_task(cluster):
    @ray.remote
    def parent():
        get([where.remote(number) for number in range(3)])

    get(ref := on(cluster.nodes[1], parent).remote())
    wait_until(lambda: len(list_tasks(parent_id=ref.task_id())) == 3, "the children are listed")
    children = sorted((r.parent_counter, r.args) for r in list_tasks(parent_id=ref.task_id()))
    assert children == [(0, [0]), (1, [1]), (2, [2])]
    root = get_task(get_task(ref.task_id()).parent_id)
    assert (root.type, root.state, root.node_id) == ("DRIVER_TASK", "RUNNING", here())


def test_actors_creation_and_calls_are_recorded_with_their_order(cluster):
    actor = on(cluster.nodes[2], Counter).remote(5)
    get([actor.add.remote(number) for number in range(3)])
    wanted = {"actor_id": actor._actor_id.hex(), "state": "FINISHED"}
    wait_until(lambda: len(list_tasks(**wanted)) == 4, "the creation is listed too")
    records = list_tasks(**wanted)
    assert sorted((r.type, r.actor_counter, r.args) for r in records) == [
        ("ACTOR_CREATION_TASK", 0, [5]),
        *[("ACTOR_TASK", number, [number]) for number in range(3)],
    ]
    assert {record.node_id for record in records} == {cluster.nodes[2].node_id}


def test_states_follow_a_task_from_waiting_to_its_end(cluster, gate):
    far = cluster.nodes[1]
    running = on(far, hold).remote(gate)
    dependant, hopeless = where.remote(running), where.options(num_cpus=9).remote()
    record = in_state(running, "RUNNING")
    assert (record.node_id, [record.pid]) == (far.node_id, gate.wait_for_arrivals())
    assert in_state(dependant, "PENDING_ARGS_AVAIL").node_id is None
    assert in_state(hopeless, QUEUED).node_id is None
    ray.cancel(hopeless)
    gate.open()
    in_state(dependant, "FINISHED")
    assert "cancel" in in_state(hopeless, "FAILED").error.lower()


def test_attempts_and_the_error_are_recorded(cluster):
    ref = on(cluster.nodes[1], ray.remote(lambda: os._exit(1)), max_retries=2).remote()
    record = in_state(ref, "FAILED")
    assert record.attempt == 2
    assert "no retry is left" in record.error


def test_task_that_a_busy_node_sends_back_counts_a_spillback(cluster, gate):
    far = cluster.nodes[1]
    blocker = on(far, hold, num_cpus=2).remote(gate)
    gate.wait_for_arrivals()
    ref = on(far, where).remote()
    wait_until(lambda: get_task(ref.task_id()).spillbacks, "the task has come back")
    gate.open()
    get([ref, blocker])


def test_large_job_shows_on_every_node_and_filters_combine(cluster):
    slice_ = ray.remote(lambda: time.sleep(0.005) or here()).options(name="slice")
    ran = collections.Counter(get([slice_.remote() for _ in range(600)]))
    assert set(ran) == ids(cluster.nodes)
    job = ray.get_runtime_context().get_job_id()
    for node, count in ran.items():
        assert (
            len(list_tasks(function="slice", state="FINISHED", node_id=node, job_id=job)) == count
        )
    assert len(list_tasks(function="slice", limit=7)) == 7
    assert list_tasks(function="slice", state="RUNNING") == []


def test_added_task_reads_back_and_an_unknown_one_is_named():
    record = add_task("outside", args=(1, "two"), kwargs={"three": 3.0}, resources={"CPU": 2})
    assert get_task(record.task_id) == record
    assert (record.args, record.kwargs, record.state) == ([1, "two"], {"three": 3.0}, QUEUED)
    unknown = "12" * 24
    with pytest.raises(UnknownTask, match=unknown):
        get_task(unknown)
    with pytest.raises(UnknownTask, match=unknown):
        update_task(unknown, if_state=QUEUED, if_attempt=0, state="RUNNING")
    with pytest.raises(ValueError, match="FINISHED"):
        list_tasks(state="DONE")


def test_update_applies_only_in_the_expected_state_and_attempt():
    record = add_task("conditional")
    assert not move(record, "RUNNING", "FINISHED")
    assert not move(record, QUEUED, "RUNNING", attempt=1)
    assert get_task(record.task_id) == record
    assert move(record, QUEUED, "RUNNING", node_id=here())
    assert not move(record, QUEUED, "FAILED")
    assert get_task(record.task_id).node_id == here()
    assert move(record, "RUNNING", "LOST", node_id="")
    assert get_task(record.task_id).node_id is None


def test_one_of_several_racing_updates_wins(cluster):
    record, claim = add_task("contested"), ray.remote(move)
    assert (
        sum(get([on(n, claim).remote(record, QUEUED, "RUNNING") for n in cluster.nodes * 3])) == 1
    )


def test_marking_a_task_lost_does_not_run_it_again(gate):
    ref = hold.remote(gate)
    assert move(in_state(ref, "RUNNING"), "RUNNING", "LOST")
    gate.open()
    get(ref)
    assert in_state(ref, "FINISHED").attempt == 0
    assert len(gate.arrivals()) == 1


def test_subscriptions_get_each_matching_write_once_and_none_from_before(cluster):
    one, two = cluster.nodes[1].node_id, cluster.nodes[2].node_id
    add_task("followed")
    writes = [(QUEUED, None), ("RUNNING", one), ("FINISHED", one)]
    writes += [(QUEUED, None), ("RUNNING", two), ("FINISHED", two)]
    filters = [(None, None), ("RUNNING", None), (None, one), ("FINISHED", two)]
    subscriptions = [Subscription(state=state, node_id=node) for state, node in filters]
    for node in (one, two):
        record = add_task("followed")
        move(record, QUEUED, "RUNNING", node_id=node)
        move(record, QUEUED, "FAILED")
        move(record, "RUNNING", "FINISHED")
    for (state, node), subscription in zip(filters, subscriptions, strict=True):
        expected = [(s, n) for s, n in writes if state in (None, s) and node in (None, n)]
        with subscription:
            records = received(subscription, "followed", len(expected))
        assert [(record.state, record.node_id) for record in records] == expected
        assert subscription.poll(0) == []


def test_subscriber_hears_once_of_each_task_that_finishes():
    @ray.remote
    def brief():
        pass

    with Subscription(state="FINISHED") as subscription:
        wait_all(refs := [brief.remote() for _ in range(300)])
        records = received(subscription, get_task(refs[0].task_id()).function, 300)
    assert sorted(r.task_id for r in records) == sorted(ref.task_id().hex() for ref in refs)
    assert subscription.missed == 0


def test_slow_subscriber_is_told_how_much_it_missed_and_holds_nobody_up():
    actor = Counter.remote()
    get(actor.add.remote())
    wait_until(
        lambda: len(list_tasks(actor_id=actor._actor_id.hex(), state="FINISHED")) == 2, "quiet"
    )
    with Subscription(state="FINISHED") as slow:
        wait_all(refs := [actor.add.remote() for _ in range(12_000)])
        in_state(refs[-1], "FINISHED")
        records = slow.poll(0) or slow.poll(30)
        assert slow.missed > 0
        assert len(records) + slow.missed == 12_000
