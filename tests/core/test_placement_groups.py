"""Placement groups on one machine: what they reserve, who may use it, and how long they last."""

import pytest
from support import available, get, stays_pending, wait_for_exit, wait_until

import skate as ray
from skate import exceptions
from skate.util import (
    get_current_placement_group,
    get_placement_group,
    placement_group,
    placement_group_table,
    remove_placement_group,
)
from skate.util.scheduling_strategies import PlacementGroupSchedulingStrategy


@pytest.fixture(scope="module", autouse=True)
def _runtime():
    with ray.init(address="local", num_cpus=4, num_gpus=2):
        yield


@pytest.fixture
def reserve():
    """A function that makes a group, which is removed when the test ends."""
    groups = []

    def reserve(*bundles, **options):
        groups.append(placement_group(list(bundles), **options))
        return groups[-1]

    yield reserve
    for group in groups:
        remove_placement_group(group)
    wait_until(lambda: (available("CPU"), available("GPU")) == (4, 2), "everything is free")


def inside(group, remote, index=-1, capture=None, **options):
    strategy = PlacementGroupSchedulingStrategy(group, index, capture)
    return remote.options(scheduling_strategy=strategy, **options)


def state(group):
    return placement_group_table(group)["state"]


@ray.remote
def call(function, *args):
    return function(*args)


@ray.remote
class Member:
    def call(self, function, *args):
        return function(*args)


def test_ready_group_holds_its_resources_and_is_described(reserve):
    group = reserve({"CPU": 1}, {"CPU": 2}, name="pair")
    assert get(group.ready()) == group == get_placement_group("pair")
    assert (group.bundle_count, group.bundle_specs) == (2, [{"CPU": 1}, {"CPU": 2}])
    assert (available("CPU"), available(f"CPU_group_{group.id.hex()}")) == (1, 3)
    row = placement_group_table()[group.id.hex()]
    assert (row["name"], row["strategy"], row["state"]) == ("pair", "PACK", "CREATED")
    assert set(row["bundles_to_node_id"].values()) == {ray.get_runtime_context().get_node_id()}


def test_group_that_does_not_fit_holds_nothing_until_all_of_it_does(reserve):
    first = reserve({"CPU": 2})
    second = reserve({"CPU": 2}, {"CPU": 1})
    ref = inside(second, call).remote(int)
    assert not second.wait(0.2)
    assert (state(second), available("CPU")) == ("PENDING", 2)
    remove_placement_group(first)
    assert get(ref) == 0


def test_group_waits_for_running_tasks_and_is_not_starved_by_queued_ones(reserve, gate):
    running = call.options(num_cpus=4).remote(gate.pass_through)
    gate.wait_for_arrivals()
    group = reserve({"CPU": 4})
    assert not group.wait(0.2)
    gate.open()
    get([running, group.ready()])


def test_reserved_resources_are_only_for_the_group_and_limit_it(reserve, gate):
    group = reserve({"CPU": 1}, {"CPU": 3})
    get(group.ready())
    outside = call.remote(int)
    first, second = [inside(group, call, 0).remote(gate.pass_through) for _ in range(2)]
    gate.wait_for_arrivals()
    assert get(inside(group, call).remote(int)) == 0
    assert stays_pending(outside)
    assert len(gate.arrivals()) == 1
    gate.open()
    get([first, second])
    remove_placement_group(group)
    assert get(outside) == 0


@pytest.mark.parametrize("capture", [True, False])
def test_children_join_the_group_only_if_it_captures_them(reserve, capture):
    def family():
        child = call.remote(get_current_placement_group)
        actor = Member.remote().call.remote(get_current_placement_group)
        return [get_current_placement_group(), *get([child, actor])]

    group = reserve({"CPU": 2})
    expected = [group, *[group if capture else None] * 2]
    assert get(inside(group, call, capture=capture).remote(family)) == expected


def test_task_that_waits_lends_its_cpu_to_its_child_in_the_bundle(reserve):
    parent = inside(reserve({"CPU": 1}), call, capture=True)
    assert get(parent.remote(lambda: get(call.remote(int)))) == 0


def test_every_bundle_with_a_fraction_of_a_gpu_holds_an_actor_of_its_size(reserve):
    shares = [0.1, 0.9, 0.9]
    group = reserve(*[{"GPU": share} for share in shares])
    members = [
        inside(group, Member, index, num_cpus=0, num_gpus=share).remote()
        for index, share in enumerate(shares)
    ]
    _, second, third = get([member.call.remote(ray.get_gpu_ids) for member in members])
    assert second != third


def test_fractions_that_fit_no_device_are_not_reserved(reserve):
    assert not reserve(*[{"GPU": 0.6}] * 3).wait(0.2)
    assert available("GPU") == 2


def test_bundle_keeps_its_own_gpu(reserve):
    group = reserve({"CPU": 1, "GPU": 1})
    within = inside(group, call, num_gpus=1)
    [device] = get(within.remote(ray.get_gpu_ids))
    assert get(call.options(num_gpus=1).remote(ray.get_gpu_ids)) != [device]
    assert get(within.remote(ray.get_gpu_ids)) == [device]


def test_removal_fails_running_queued_and_later_tasks(reserve, gate):
    group = reserve({"CPU": 1})
    refs = [inside(group, call).remote(gate.pass_through) for _ in range(2)]
    [pid] = gate.wait_for_arrivals()
    remove_placement_group(group)
    for ref in (*refs, inside(group, call).remote(int)):
        with pytest.raises(exceptions.TaskPlacementGroupRemoved):
            get(ref)
    wait_for_exit(pid)
    assert state(group) == "REMOVED"


def test_removal_kills_actors_for_good(reserve):
    group = reserve({"CPU": 1})
    actor = inside(group, Member, max_restarts=-1).remote()
    get(actor.call.remote(int))
    remove_placement_group(group)
    with pytest.raises(exceptions.RayActorError, match="placement group"):
        get(actor.call.remote(int))
    with pytest.raises(exceptions.ActorPlacementGroupRemoved):
        get(inside(group, Member).remote().call.remote(int))


def test_removal_of_a_pending_group_fails_all_that_waits_for_it(reserve):
    group = reserve({"CPU": 100})
    refs = [group.ready(), inside(group, call).remote(int)]
    refs.append(inside(group, Member).remote().call.remote(int))
    assert stays_pending(*refs)
    remove_placement_group(group)
    for ref in refs:
        with pytest.raises(exceptions.RayError, match="placement group"):
            get(ref)


def test_name_is_taken_until_its_group_is_removed(reserve):
    group = reserve({"CPU": 1}, name="only")
    with pytest.raises(ValueError, match="only"):
        reserve({"CPU": 1}, name="only")
    remove_placement_group(group)
    with pytest.raises(ValueError, match="only"):
        get_placement_group("only")
    assert reserve({"CPU": 1}, name="only").wait()


def test_group_ends_with_the_actor_that_made_it_unless_it_is_detached(reserve):
    actor = Member.remote()
    owned = get(actor.call.remote(placement_group, [{"CPU": 1}]))
    detached = get(actor.call.remote(placement_group, [{"CPU": 1}], "PACK", "", "detached"))
    ray.kill(actor)
    wait_until(lambda: state(owned) == "REMOVED", "the group is removed")
    assert detached.wait()
    remove_placement_group(detached)


def test_request_that_fits_no_bundle_is_refused_at_once(reserve):
    group = reserve({"CPU": 1}, {"CPU": 2})
    for index, cpus in [(-1, 3), (0, 2), (2, 1)]:
        with pytest.raises(ValueError, match="undle"):
            inside(group, call, index, num_cpus=cpus).remote(int)


@pytest.mark.parametrize(
    "arguments",
    [([],), ([{}],), ([{"CPU": 0}],), ([{"CPU": -1}],), ([{"GPU": 1.5}],), ([{"CPU": 1}], "NEAR")],
)
def test_bad_request_is_refused(arguments):
    with pytest.raises(ValueError, match=r"undle|strategy"):
        placement_group(*arguments)
