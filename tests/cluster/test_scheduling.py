"""Which node a task or actor runs on, and what the load report says of those that wait."""

import collections
import time

import pytest
from drills import Counter, here, hold, ids, make, on, where
from support import available, get, stays_pending, wait_all, wait_until

import skate as ray
from skate.exceptions import ActorUnschedulableError, TaskUnschedulableError
from skate.util import cluster_load, placement_group, remove_placement_group
from skate.util.scheduling_strategies import DoesNotExist, In, NodeLabelSchedulingStrategy, NotIn

NOWHERE = "ab" * 28


@pytest.fixture(autouse=True)
def _idle(cluster):
    wait_until(lambda: available("CPU") == 6, "the last test's work has ended")


def demand(kind):
    return [(entry["resources"], entry["count"]) for entry in cluster_load()[kind]]


def test_task_stays_on_its_callers_node_while_that_has_room(cluster):
    @ray.remote
    def children():
        return {get(where.remote()) for _ in range(20)}

    assert {get(where.remote()) for _ in range(20)} == {here()}
    assert get(on(cluster.nodes[1], children).remote()) == {cluster.nodes[1].node_id}


def test_tasks_spill_over_until_every_cpu_is_used_and_no_further(cluster, gate):
    refs = [hold.remote(gate) for _ in range(6)]
    gate.wait_for_arrivals(6)
    extra = where.remote()
    assert stays_pending(extra)
    gate.open()
    assert collections.Counter(get(refs)) == dict.fromkeys(ids(cluster.nodes), 2)
    get(extra)


def test_many_short_tasks_use_every_node_and_each_runs_once(cluster, runs):
    @ray.remote
    def step(number):
        runs.write(number)
        time.sleep(0.005)
        return number, here()

    numbers, nodes = zip(*get([step.remote(n) for n in range(600)]), strict=True)
    assert list(numbers) == sorted(map(int, runs.read())) == list(range(600))
    assert set(nodes) == ids(cluster.nodes)


def test_waiting_task_takes_whichever_node_frees_up(cluster, gate):
    head, middle, last = cluster.nodes
    blockers = [on(node, hold, num_cpus=2).remote(gate) for node in (head, middle)]
    actor = on(last, Counter, num_cpus=2).remote()
    get(actor.add.remote())
    gate.wait_for_arrivals(2)
    refs = [where.remote() for _ in range(5)]
    assert stays_pending(*refs)
    ray.kill(actor)
    assert set(get(refs)) == {last.node_id}
    assert stays_pending(*blockers)


def test_task_goes_to_the_node_with_its_resource(cluster):
    for zone, node in zip("abc", cluster.nodes, strict=True):
        assert get(where.options(resources={zone: 1}).remote()) == node.node_id
        assert get(Counter.options(resources={zone: 1}).remote().where.remote()) == node.node_id


def test_task_follows_its_largest_argument(cluster):
    _, middle, last = cluster.nodes
    small, large = on(middle, make).remote(1, 2), on(last, make).remote(1, 16)
    assert get(where.remote(small)) == middle.node_id
    assert get(where.remote(small, large)) == last.node_id


def test_task_does_not_wait_for_the_busy_node_that_has_its_argument(cluster, gate):
    last = cluster.nodes[2]
    large = on(last, make).remote(1, 8)
    ray.wait([large], fetch_local=False)
    blocker = on(last, hold, num_cpus=2).remote(gate)
    gate.wait_for_arrivals()
    assert get(where.remote(large)) != last.node_id
    assert stays_pending(blocker)


def test_spread_tasks_go_round_the_nodes_even_one_at_a_time(cluster):
    spread = where.options(scheduling_strategy="SPREAD")
    assert {get(spread.remote()) for _ in range(12)} == ids(cluster.nodes)
    assert set(get([spread.remote() for _ in range(30)])) == ids(cluster.nodes)


def test_spread_actors_get_a_node_each(cluster):
    actors = [Counter.options(scheduling_strategy="SPREAD", num_cpus=1).remote() for _ in range(3)]
    assert set(get([actor.where.remote() for actor in actors])) == ids(cluster.nodes)


def test_actors_fill_the_cluster_and_one_more_waits(cluster):
    *actors, extra = [Counter.options(num_cpus=1).remote() for _ in range(7)]
    nodes = collections.Counter(get([actor.where.remote() for actor in actors]))
    assert nodes == dict.fromkeys(ids(cluster.nodes), 2)
    assert stays_pending(late := extra.add.remote())
    ray.kill(actors[-1])
    assert get(late) == 1


def test_hard_affinity_waits_for_its_busy_node(cluster, gate):
    node = cluster.nodes[1]
    blocker = on(node, hold, num_cpus=2).remote(gate)
    gate.wait_for_arrivals()
    assert stays_pending(ref := on(node, where).remote())
    gate.open()
    assert get([ref, blocker]) == [node.node_id] * 2


def test_affinity_to_a_missing_node_fails_unless_it_is_soft(cluster):
    with pytest.raises(TaskUnschedulableError, match=NOWHERE):
        get(on(NOWHERE, where).remote())
    with pytest.raises(ActorUnschedulableError):
        get(on(NOWHERE, Counter).remote().add.remote())
    assert get(on(NOWHERE, where, soft=True).remote()) in ids(cluster.nodes)
    assert get(on(NOWHERE, Counter, soft=True).remote().add.remote()) == 1


@pytest.mark.parametrize(
    ("options", "index"),
    [
        ({"label_selector": {"zone": "b"}}, 1),
        ({"label_selector": {"zone": "in(c,x)"}}, 2),
        ({"label_selector": {"zone": "!in(a,c)"}}, 1),
        (
            {
                "label_selector": {"zone": "x"},
                "fallback_strategy": [{"label_selector": {"zone": "c"}}],
            },
            2,
        ),
        ({"label_selector": {"zone": "b"}, "fallback_strategy": [{"label_selector": {}}]}, 1),
        ({"scheduling_strategy": NodeLabelSchedulingStrategy({"zone": NotIn("a", "b")})}, 2),
        (
            {
                "scheduling_strategy": NodeLabelSchedulingStrategy(
                    {"x": DoesNotExist()}, soft={"zone": In("b")}
                )
            },
            1,
        ),
    ],
)
def test_labels_choose_the_node(cluster, options, index):
    refs = [where.options(**options).remote(), Counter.options(**options).remote().where.remote()]
    assert get(refs) == [cluster.nodes[index].node_id] * 2


def test_nested_tasks_wider_than_the_cluster_finish(cluster):
    @ray.remote
    def tree(depth):
        return sum(get([tree.remote(depth - 1) for _ in range(3)])) if depth else 1

    assert get(tree.remote(4)) == 81


def test_load_shows_each_nodes_total_and_free_resources(cluster, gate):
    def cpus(column):
        nodes = cluster_load()["nodes"]
        return [nodes[node.node_id][column].get("CPU", 0) for node in cluster.nodes]

    actor = on(cluster.nodes[1], Counter, num_cpus=0.5).remote()
    refs = [actor.add.remote(), on(cluster.nodes[2], hold, num_cpus=2).remote(gate)]
    wait_until(lambda: cpus("free") == [2, 1.5, 0], "the load shows what is held")
    assert cpus("total") == [2, 2, 2]
    gate.open()
    wait_all(refs)
    wait_until(lambda: cpus("free") == [2, 1.5, 2], "the load shows what was released")


def test_load_counts_waiting_and_infeasible_demand_and_reading_changes_nothing(cluster, gate):
    refs = [hold.remote(gate) for _ in range(50)]
    hopeless = [where.options(num_cpus=3).remote() for _ in range(7)]
    actor = Counter.options(num_cpus=3).remote()
    group = placement_group([{"CPU": 5}])
    expected = [({"CPU": 1}, 44)], [({"CPU": 3}, 8)]
    wait_until(lambda: (demand("waiting"), demand("infeasible")) == expected, "demand is counted")
    assert (demand("waiting"), demand("infeasible")) == expected
    [pending] = cluster_load()["pending_placement_groups"]
    assert pending["bundles"] == {0: {"CPU": 5}}

    gate.open()
    wait_all(refs)
    for ref in hopeless:
        ray.cancel(ref)
    ray.kill(actor)
    remove_placement_group(group)
    wait_until(lambda: not demand("waiting") and not demand("infeasible"), "no demand is left")
    assert not cluster_load()["pending_placement_groups"]


def test_ten_thousand_arguments_reach_another_node(cluster):
    @ray.remote
    def total(*numbers):
        return sum(numbers)

    refs = [ray.put(number) for number in range(10_000)]
    assert get(on(cluster.nodes[1], total).remote(*refs)) == sum(range(10_000))


def test_three_thousand_results_return_from_another_node(cluster):
    @ray.remote(num_returns=3000)
    def many():
        return list(range(3000))

    assert get(on(cluster.nodes[1], many).remote()) == list(range(3000))


def test_one_get_reads_ten_thousand_objects_of_another_node(cluster):
    @ray.remote
    def many():
        return [ray.put(number) for number in range(10_000)]

    assert get(get(on(cluster.nodes[1], many).remote())) == list(range(10_000))


def test_a_thousand_placement_groups_exist_at_once(cluster):
    groups = [placement_group([{"CPU": 0.002}] * 2, "STRICT_SPREAD") for _ in range(1000)]
    get([group.ready() for group in groups])
    assert available("CPU") == 2
    for group in groups:
        remove_placement_group(group)
    assert available("CPU") == 6
