"""Resources and labels decide what may run, and how much of it at once."""

import os

import pytest
from samples import Counter, call, echo, gated
from support import MIB, available, get, kill, stays_pending, wait_until

import skate as ray
from skate.exceptions import ActorUnschedulableError, TaskUnschedulableError
from skate.util.scheduling_strategies import (
    DoesNotExist,
    Exists,
    In,
    NodeAffinitySchedulingStrategy,
    NodeLabelSchedulingStrategy,
    NotIn,
)

TOTALS = {"CPU": 2, "GPU": 2, "disk": 1, "accelerator_type:T4": 1, "memory": 1000 * MIB}


@pytest.fixture(scope="module", autouse=True)
def _node():
    ray.init(
        address="local",
        num_cpus=2,
        num_gpus=2,
        resources={"disk": 1, "accelerator_type:T4": 1},
        labels={"zone": "a", "ray.io/accelerator-type": "T4"},
        _memory=1000 * MIB,
    )
    yield
    ray.shutdown()


@pytest.fixture(autouse=True)
def _everything_is_free(_node):
    wait_until(everything_is_free, "earlier work has given its resources back")


def everything_is_free():
    free = ray.available_resources()
    return all(free.get(name) == total for name, total in TOTALS.items())


def devices():
    return [str(n) for n in ray.get_gpu_ids()], os.environ.get("CUDA_VISIBLE_DEVICES")


def node_id():
    return ray.get_runtime_context().get_node_id()


def test_cluster_resources_are_floats_and_include_the_built_in_ones():
    resources = ray.cluster_resources()
    assert {name: resources[name] for name in TOTALS} == TOTALS
    assert {type(amount) for amount in resources.values()} == {float}
    assert resources["object_store_memory"] > 0
    assert resources["node:__internal_head__"] == 1
    assert resources[f"node:{ray.nodes()[0]['NodeManagerAddress']}"] == 1


def test_nodes_describes_the_one_node():
    (node,) = ray.nodes()
    assert node["NodeID"] == node_id()
    assert node["Alive"] is node["alive"] is True
    assert node["NodeManagerHostname"] == os.uname().nodename
    assert node["NodeName"]
    assert node["Resources"] == ray.cluster_resources()
    assert node["Labels"].items() >= {"zone": "a", "ray.io/node-id": node_id()}.items()
    assert ray.get_runtime_context().get_node_labels() == node["Labels"]


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({}, 2),
        ({"num_cpus": 2}, 1),
        ({"num_cpus": 1.5}, 1),
        ({"num_cpus": 0.5}, 4),
        ({"num_cpus": 0}, 5),
        ({"resources": {"disk": 1}}, 1),
        ({"num_cpus": 0, "resources": {"disk": 0.3}}, 3),
        ({"num_cpus": 0, "num_gpus": 0.6}, 2),
        ({"memory": 600 * MIB}, 1),
    ],
    ids=str,
)
def test_as_many_tasks_run_as_fit_and_no_more(gate, options, limit):
    refs = [gated.options(**options).remote(gate) for _ in range(5)]
    gate.wait_for_arrivals(limit)
    assert stays_pending(*refs)
    assert len(gate.arrivals()) == limit
    gate.open()
    get(refs)


def test_tasks_of_different_shapes_and_owners_share_one_total(gate):
    disk = {"disk": 0.5}
    submitter = Counter.remote()
    refs = [
        gated.options(resources=disk).remote(gate),
        gated.options(resources=disk, num_cpus=0).remote(gate),
        submitter.call.remote(lambda: ray.get(gated.options(resources=disk).remote(gate))),
    ]
    gate.wait_for_arrivals(2)
    assert stays_pending(*refs)
    assert len(gate.arrivals()) == 2
    gate.open()
    get(refs)


def test_fractions_add_up_exactly(gate):
    refs = [
        gated.options(num_cpus=0, resources={"disk": share}).remote(gate)
        for share in (0.1, 0.2, 0.3, 0.3999, 0.0001)
    ]
    gate.wait_for_arrivals(5)
    wait_until(lambda: available("disk") == 0, "the disk is used up")
    gate.open()
    get(refs)


def test_available_resources_follow_running_work(gate):
    ref = gated.options(num_cpus=0.5, resources={"disk": 0.25}).remote(gate)
    gate.wait_for_arrivals()
    wait_until(lambda: (available("CPU"), available("disk")) == (1.5, 0.75), "the use shows")
    gate.open()
    get(ref)
    wait_until(everything_is_free, "the task gives its resources back")


def test_resources_come_back_from_a_killed_worker(gate):
    gated.options(num_gpus=2, resources={"disk": 1}, max_retries=0).remote(gate)
    kill(gate.wait_for_arrivals()[0])
    wait_until(everything_is_free, "the dead worker's resources are free")


def test_request_that_fits_nowhere_waits_and_blocks_nothing():
    refs = [echo.options(num_cpus=3).remote(), echo.options(resources={"tape": 1}).remote()]
    assert get(echo.options(num_cpus=2).remote("through")) == "through"
    assert stays_pending(*refs)
    for ref in refs:
        ray.cancel(ref)


def test_task_blocked_in_get_lends_its_cpu_but_not_its_other_resources(gate):
    outer = call.options(num_cpus=2, resources={"disk": 1})
    ref = outer.remote(lambda: ray.get(gated.options(num_cpus=2).remote(gate)))
    gate.wait_for_arrivals()
    assert stays_pending(echo.options(num_cpus=0, resources={"disk": 1}).remote())
    gate.open()
    get(ref)


def test_actors_hold_no_cpu_by_default_and_start_when_none_is_free(gate):
    hog = gated.options(num_cpus=2).remote(gate)
    gate.wait_for_arrivals()
    counters = [Counter.remote() for _ in range(3)]
    assert get([counter.add.remote() for counter in counters]) == [1] * 3
    gate.open()
    get(hog)
    wait_until(everything_is_free, "only the actors are left")


@pytest.mark.parametrize(
    ("options", "cpus"),
    [
        ({"num_cpus": 0.5}, 0.5),
        ({"resources": {"disk": 1}}, 1),
        ({"num_gpus": 1}, 1),
        ({"memory": MIB}, 0),
    ],
    ids=str,
)
def test_actor_that_names_a_resource_other_than_memory_holds_a_cpu(options, cpus):
    counter = Counter.options(**options).remote()
    held = get(counter.call.remote(lambda: ray.get_runtime_context().get_assigned_resources()))
    assert held.get("CPU", 0) == cpus
    wait_until(lambda: available("CPU") == 2 - cpus, "the actor's share shows")


def test_actor_waits_for_resources_until_their_holder_ends():
    holder = Counter.options(num_cpus=2).remote()
    get(holder.add.remote())
    waiter = Counter.options(num_cpus=2).remote()
    ref = waiter.add.remote()
    assert stays_pending(ref)
    ray.kill(holder)
    assert get(ref) == 1


def test_idle_workers_give_way_to_an_actor_or_a_wider_task():
    for _ in range(3):
        get([echo.remote() for _ in range(50)])
        assert get(echo.options(num_cpus=2).remote(1)) == 1
    assert get(Counter.options(num_cpus=2).remote().add.remote()) == 1


def test_task_sees_only_the_gpus_that_it_was_given():
    ids, visible = get(call.options(num_gpus=2).remote(devices))
    assert sorted(ids) == ["0", "1"]
    assert visible == ",".join(ids)
    for _ in range(3):
        assert get(call.remote(devices)) == ([], None)


def test_concurrent_tasks_get_different_gpus(gate):
    def hold():
        gate.pass_through()
        return devices()

    refs = [call.options(num_gpus=1).remote(hold) for _ in range(2)]
    gate.wait_for_arrivals(2)
    gate.open()
    assert sorted(get(refs)) == [(["0"], "0"), (["1"], "1")]


def test_fractions_of_a_gpu_never_span_or_overfill_a_device():
    actors, loads = [], {"0": 0, "1": 0}
    for share in (0.75, 0.5, 0.5, 0.25):
        actors.append(Counter.options(num_cpus=0, num_gpus=share).remote())
        (device,), _ = get(actors[-1].call.remote(devices))
        loads[device] += share
    assert loads == {"0": 1, "1": 1}


def test_runtime_context_reports_resources_and_accelerators():
    def assigned():
        context = ray.get_runtime_context()
        return context.get_assigned_resources(), context.get_accelerator_ids()["GPU"]

    resources, gpus = get(call.options(num_gpus=2, resources={"disk": 0.5}).remote(assigned))
    assert resources == {"CPU": 1, "GPU": 2, "disk": 0.5}
    assert sorted(gpus) == ["0", "1"]


def test_gpus_in_the_decorator_mean_a_fresh_worker_for_each_call():
    pid = ray.remote(num_gpus=1)(lambda: os.getpid())
    assert len({get(pid.remote()) for _ in range(3)}) == 3


def test_accelerator_type_must_be_present():
    assert get(echo.options(accelerator_type="T4").remote(1)) == 1
    ref = echo.options(accelerator_type="A100").remote()
    assert stays_pending(ref)
    ray.cancel(ref)


@pytest.mark.parametrize("strategy", [None, "DEFAULT", "SPREAD"])
def test_named_strategies_run_on_the_one_node(strategy):
    assert get(call.options(scheduling_strategy=strategy).remote(node_id)) == node_id()


def test_affinity_to_this_node_or_softly_to_a_missing_one_runs():
    for target, soft in ((node_id(), False), (ray.NodeID.from_random().hex(), True)):
        strategy = NodeAffinitySchedulingStrategy(target, soft=soft)
        assert get(echo.options(scheduling_strategy=strategy).remote(1)) == 1
        assert get(Counter.options(scheduling_strategy=strategy).remote().add.remote()) == 1


def test_hard_affinity_to_a_missing_node_fails():
    strategy = NodeAffinitySchedulingStrategy(ray.NodeID.from_random().hex(), soft=False)
    with pytest.raises(TaskUnschedulableError):
        get(echo.options(scheduling_strategy=strategy).remote())
    with pytest.raises(ActorUnschedulableError):
        get(Counter.options(scheduling_strategy=strategy).remote().add.remote())


def test_hard_affinity_to_a_node_that_is_too_small_fails():
    strategy = NodeAffinitySchedulingStrategy(node_id(), soft=False)
    with pytest.raises(TaskUnschedulableError):
        get(echo.options(num_cpus=3, scheduling_strategy=strategy).remote())


def test_matching_label_selectors_run():
    selectors = [{"zone": value} for value in ("a", "!b", "in(a,b)", "!in(b,c)")]
    selectors += [{"rack": "!1"}, {"zone": "a", "ray.io/node-id": node_id()}]
    get([echo.options(label_selector=selector).remote() for selector in selectors])
    assert get(Counter.options(label_selector={"zone": "a"}).remote().add.remote()) == 1


def test_other_label_selectors_wait():
    selectors = [{"zone": value} for value in ("b", "!a", "in(b,c)", "!in(a,b)")]
    selectors += [{"rack": "1"}, {"zone": "a", "rack": "1"}]
    get(echo.remote())
    refs = [echo.options(label_selector=selector).remote() for selector in selectors]
    counter = Counter.options(label_selector={"zone": "b"}).remote()
    assert stays_pending(counter.add.remote(), *refs)
    ray.kill(counter)
    for ref in refs:
        ray.cancel(ref)


def test_fallback_is_used_when_the_selector_matches_nothing():
    fallbacks = [{"label_selector": {"zone": zone}} for zone in "ca"]
    options = {"label_selector": {"zone": "b"}, "fallback_strategy": fallbacks}
    assert get(echo.options(**options).remote(1)) == 1
    assert get(Counter.options(**options).remote().add.remote()) == 1


def test_label_strategy_insists_on_hard_conditions_only():
    def submit(hard, soft=None):
        strategy = NodeLabelSchedulingStrategy(hard, soft=soft)
        return echo.options(scheduling_strategy=strategy).remote()

    get([submit({"zone": each}) for each in (In("a", "b"), NotIn("b"), Exists())])
    get(submit({"rack": DoesNotExist()}, soft={"zone": In("b")}))
    refs = [submit({"zone": each}) for each in (In("b"), NotIn("a"), DoesNotExist())]
    assert stays_pending(*refs)
    for ref in refs:
        ray.cancel(ref)
