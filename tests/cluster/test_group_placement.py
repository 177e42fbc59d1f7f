"""Placement groups over several nodes, and when one of those dies."""

import pytest
from drills import Counter, crash, hold, inside, on, where
from support import MOMENT, available, get, wait_all, wait_for_exit, wait_until

from skate import exceptions
from skate.util import placement_group, placement_group_table, remove_placement_group


def nodes_of(group):
    return list(placement_group_table(group)["bundles_to_node_id"].values())


def test_strategies_place_bundles_as_they_say(start_cluster):
    cluster = start_cluster(2, 2, {"num_cpus": 2, "labels": {"disk": "fast"}})

    def placed(strategy, count, fits=True, **options):
        group = placement_group([{"CPU": 1}] * count, strategy, **options)
        nodes = []
        if fits:
            nodes = get([inside(group, where, index).remote() for index in range(count)])
            assert nodes == nodes_of(group)
        else:
            assert not group.wait(MOMENT)
            assert available("CPU") == 6
        remove_placement_group(group)
        wait_until(lambda: available("CPU") == 6, "the group's resources are free")
        return nodes

    def spread(*arguments):
        return len(set(placed(*arguments)))

    assert [spread("PACK", count) for count in (2, 4)] == [1, 2]
    assert [spread("STRICT_PACK", 2), spread("STRICT_PACK", 3, False)] == [1, 0]
    assert [spread("SPREAD", count) for count in (2, 4)] == [2, 3]
    assert [spread("STRICT_SPREAD", 3), spread("STRICT_SPREAD", 4, False)] == [3, 0]
    selectors = [{}, {"disk": "fast"}]
    assert (
        placed("STRICT_SPREAD", 2, bundle_label_selector=selectors)[1] == cluster.nodes[2].node_id
    )


def test_group_gets_a_new_node_for_its_lost_bundle_and_its_work_resumes(start_cluster, gate):
    cluster = start_cluster(0, 2, 2)
    _, doomed, other = cluster.nodes
    group = placement_group([{"CPU": 2}] * 2, "STRICT_SPREAD")
    get(group.ready())
    index = nodes_of(group).index(doomed.node_id)
    moved, stayed = [
        inside(group, Counter, i, num_cpus=1, max_restarts=1, max_task_retries=1).remote()
        for i in (index, 1 - index)
    ]
    wait_all([moved.add.remote(), stayed.add.remote()])
    ref = inside(group, hold, index).remote(gate)
    gate.wait_for_arrivals()
    crash(cluster, doomed)
    assert placement_group_table(group)["state"] == "RESCHEDULING"
    assert get([stayed.add.remote(), inside(group, where).remote()]) == [2, other.node_id]

    new = cluster.add_node(num_cpus=2)
    gate.open()
    assert get([ref, moved.where.remote()]) == [new.node_id] * 2
    assert placement_group_table(group)["state"] == "CREATED"


def test_removing_a_group_fails_its_tasks_on_other_nodes(start_cluster, gate):
    start_cluster(0, 1)
    group = placement_group([{"CPU": 1}])
    refs = [inside(group, hold).remote(gate) for _ in range(3)]
    [pid] = gate.wait_for_arrivals()
    remove_placement_group(group)
    for ref in (*refs, inside(group, where).remote()):
        with pytest.raises(exceptions.TaskPlacementGroupRemoved):
            get(ref)
    wait_for_exit(pid)
    get(where.remote())


def test_node_may_die_with_a_groups_owner_and_its_members(start_cluster):
    def build():
        group = placement_group([{"CPU": 1}] * 2)
        members = [inside(group, Counter, index).remote() for index in range(2)]
        get([member.add.remote() for member in members])
        return group, members

    cluster = start_cluster(0, 2)
    owner = on(cluster.nodes[1], Counter).remote()
    group, members = get(owner.run.remote(build))
    cluster.remove_node(cluster.nodes[1], allow_graceful=False)
    with pytest.raises(exceptions.ActorDiedError):
        get(members[0].add.remote())
    assert placement_group_table(group)["state"] == "REMOVED"


def test_groups_creator_and_members_of_other_owners_may_die_together(start_cluster):
    cluster = start_cluster(0, 2)
    owner = on(cluster.nodes[1], Counter).remote()
    group = get(owner.run.remote(placement_group, [{"CPU": 1}]))
    member = inside(group, Counter).remote()
    get(member.add.remote())
    cluster.remove_node(cluster.nodes[1], allow_graceful=False)
    with pytest.raises(exceptions.ActorDiedError):
        get(member.add.remote())
    assert placement_group_table(group)["state"] == "REMOVED"
    assert cluster.control_pid
