import math

import pytest
from autoscaler.snapshots import GPU, LARGE, SMALL, Scene, group, shape

from skate.autoscaler.plan import JOIN_SECONDS
from skate.autoscaler.providers import Machine
from skate.autoscaler.providers.base import MACHINE_LABEL
from skate.autoscaler.rounding import MOST_EXACT_SHAPES
from skate.wire.records import RESOURCE_PARTS, Shape
from skate.wire.shapes import NODE_ID_LABEL

TYPES = {"small": SMALL, "large": LARGE, "gpu": GPU}


def machine_of(node):
    return node.info.labels[MACHINE_LABEL]


@pytest.mark.parametrize(
    ("count", "needs", "expected"),
    [
        (1, {"CPU": 1}, {"small": 1}),
        (16, {"CPU": 1}, {"large": 1}),
        (34, {"CPU": 1}, {"large": 2, "small": 1}),
        (3, {"CPU": 9}, {"large": 3}),
        (5, {"GPU": 1}, {"gpu": 2}),
        (8, {"GPU": 0.5}, {"gpu": 1}),
        (5, {"GPU": 0.6}, {"gpu": 2}),
        (1, {"CPU": 17}, {}),
    ],
)
def test_work_gets_the_nodes_that_waste_least(count, needs, expected):
    assert Scene(TYPES).want(count, **needs).launches() == expected


def test_a_launch_and_a_refusal_say_why():
    decided = Scene(TYPES).want(2, CPU=1).want(1, TPU=1).plan()
    assert decided.launches == [("small", 1, "no room for 2 x {'CPU': 1.0}")]
    assert decided.unmet == ["1 x {'TPU': 1.0}: no node type can hold it"]


def test_free_room_and_starting_nodes_are_used_first():
    scene = Scene(TYPES).want(20, CPU=1)
    scene.run("small")
    scene.run("large", busy=True)
    scene.start("large", "pending")
    assert scene.launches() == {"small": 1}


def test_gpus_that_are_free_only_in_pieces_are_no_room():
    scene = Scene(TYPES).want(1, GPU=0.6)
    node = scene.run("gpu")
    node.free["GPU"], node.gpu_room = int(1.6 * RESOURCE_PARTS), int(0.4 * RESOURCE_PARTS)
    assert scene.launches() == {"gpu": 1}


def test_cpu_work_rides_on_a_gpu_node_but_never_launches_one_that_it_can_do_without():
    assert Scene(TYPES).want(4, GPU=1).want(8, CPU=1).launches() == {"gpu": 1}

    scene = Scene({"small": SMALL | {"max_workers": 1}, "gpu": GPU}).want(50, CPU=1)
    assert scene.launches() == {"small": 1}
    assert scene.plan().unmet == ["48 x {'CPU': 1.0}: max_workers of small is 1"]

    scene = Scene({"gpu": GPU}, head={"CPU": 1}).want(50, CPU=1)
    assert scene.launches() == {}
    assert "asks for no GPU" in scene.plan().unmet[0]


def test_cpu_work_that_could_never_run_otherwise_gets_a_gpu_node():
    assert Scene({"small": SMALL, "gpu": GPU}).want(1, CPU=6).launches() == {"gpu": 1}


def test_larger_nodes_are_chosen_when_small_ones_would_reach_the_limit():
    assert Scene(TYPES, max_workers=2).want(7, CPU=1).launches() == {"large": 1}


def test_priority_settles_a_tie():
    types = {"a": SMALL, "b": SMALL | {"priority": 1}, "c": SMALL}
    assert Scene(types).want(1, CPU=2).launches() == {"b": 1}


def test_labels_choose_the_type_and_a_fallback_applies_when_the_first_choice_cannot_be_had():
    types = {name: SMALL | {"labels": {"zone": name}} for name in "ab"}
    scene = Scene(types).want(1, {"zone": "b"}, {"zone": "a"}, CPU=1)
    assert scene.launches() == {"b": 1}
    scene.failing = {"b": "no quota"}
    assert scene.launches() == {"a": 1}
    assert Scene(types).want(3, {"zone": "in(b,c)"}).launches() == {"b": 1}


def test_work_that_is_tied_to_a_node_or_a_bundle_launches_nothing():
    scene = Scene(TYPES)
    pinned = {NODE_ID_LABEL: scene.run("small", busy=True).info.id}
    scene.want(9, pinned, CPU=1).want(9, pinned, {}, CPU=1)
    scene.wants.append((Shape(shape(CPU=1).resources, group="0" * 36), 9))
    assert scene.plan()[:3] == ([], [], [])


def test_a_type_that_fails_gives_way_to_another():
    scene = Scene(TYPES).want(1, CPU=1)
    scene.failing = {"small": "no quota"}
    assert scene.launches() == {"large": 1}
    scene.failing["large"] = "no quota"
    assert scene.launches() == {}
    assert scene.plan().unmet == [
        "1 x {'CPU': 1.0}: large is failing to launch; small is failing to launch"
    ]


def test_what_a_type_does_not_declare_is_learnt_from_its_first_node():
    scene = Scene({"small": SMALL}).want(6, memory=2**30)
    assert scene.launches() == {"small": 1}
    scene.run("small", found={"memory": 2**31}, busy=True)
    assert scene.launches() == {"small": 3}
    scene.wants = []
    assert scene.want(1, memory=2**32).launches() == {}


def test_resources_and_labels_that_a_types_nodes_give_themselves_are_learnt():
    scene = Scene({"small": SMALL})
    node = scene.run("small", found={"disk": 1, "node:10.0.0.1": 1}, busy=True)
    node.info.labels["card"] = "T4"
    assert scene.want(2, {"card": "T4"}, disk=1).launches() == {"small": 2}
    # Each new node would be as useless as the last, for ever.
    scene.wants = []
    assert scene.want(1, {"card": "!T4"}, CPU=1).want(1, **{"node:10.0.0.1": 1}).launches() == {}


def test_very_many_amounts_of_memory_are_rounded_up_but_never_past_a_nodes():
    gib, count = 2**30, MOST_EXACT_SHAPES + 1
    types = {"small": {"resources": {"CPU": 64, "memory": 4.3 * gib, "slot": 3}}}
    scene = Scene(types, max_workers=9999, upscaling_speed=9999)
    scene.run("small", busy=True)
    for index in range(count):
        scene.want(1, CPU=1, memory=gib - index, slot=1).want(1, CPU=1, memory=4.2 * gib + index)
    scene.want(1, CPU=1, memory=4.4 * gib).want(1, TPU=1).want(1, memory=2**60)
    assert scene.launches() == {"small": count + math.ceil(count / 3)}
    assert len(scene.plan().unmet) == 3


@pytest.mark.parametrize(
    ("running", "starting", "speed", "expected"), [(0, 0, math.inf, 5), (0, 3, 1, 2), (8, 1, 2, 15)]
)
def test_upscaling_speed_limits_how_many_are_starting(running, starting, speed, expected):
    scene = Scene({"small": SMALL}, upscaling_speed=speed).want(80, CPU=2)
    for _ in range(running):
        scene.run("small", busy=True)
    for _ in range(starting):
        scene.start("small")
    assert scene.launches() == {"small": expected}
    assert "upscaling_speed" in scene.plan().unmet[0]


def test_min_workers_and_a_request_are_not_slowed_and_serve_waiting_work_too():
    scene = Scene({"small": SMALL | {"min_workers": 7}}, head={"CPU": 2}).want(20, CPU=1)
    assert scene.plan().launches == [("small", 7, "min_workers is 7")]
    scene.requested = [(shape(CPU=1), 32)]
    assert scene.launches() == {"small": 15}


def test_a_request_counts_busy_nodes_and_holds_idle_ones():
    scene = Scene({"small": SMALL})
    scene.run("small", idle=999)
    spare = scene.run("small", idle=999)
    scene.run("small", busy=True)
    scene.requested = [(shape(CPU=1), 4)]
    assert scene.launches() == {}
    assert list(scene.removals()) == [machine_of(spare)]


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ("PACK", {"small": 2}),
        ("SPREAD", {"small": 2}),
        ("STRICT_PACK", {"large": 1}),
        ("STRICT_SPREAD", {"small": 3}),
    ],
)
def test_a_group_gets_the_nodes_that_its_strategy_needs(strategy, expected):
    scene = Scene(TYPES)
    scene.groups = [group(strategy, *[{"CPU": 1}] * 3)]
    assert scene.launches() == expected


def test_a_spread_group_that_lost_a_bundle_does_not_count_on_the_nodes_of_its_others():
    scene = Scene(TYPES)
    placed = {0: scene.run("large").info.number}
    scene.groups = [group("STRICT_SPREAD", {"CPU": 1}, {"CPU": 1}, placed=placed)]
    assert scene.launches() == {"small": 1}


@pytest.mark.parametrize("strategy", ["PACK", "STRICT_PACK"])
def test_unlike_fractions_of_a_group_share_a_gpu(strategy):
    scene = Scene({"gpu": {"resources": {"GPU": 1}}}, max_workers=1)
    scene.groups = [group(strategy, {"GPU": 0.6}, {"GPU": 0.4})]
    assert scene.launches() == {"gpu": 1}


def test_each_bundle_keeps_its_labels():
    scene = Scene({name: LARGE | {"labels": {"zone": name}} for name in "ab"})
    zones = [{"zone": "a"}, {"zone": "b"}]
    scene.groups = [group("PACK", {"CPU": 1}, {"CPU": 1}, selectors=zones)]
    assert scene.launches() == {"a": 1, "b": 1}
    scene.groups = [group("STRICT_PACK", {"CPU": 1}, {"CPU": 1}, selectors=zones)]
    assert scene.launches() == {}


@pytest.mark.parametrize("strategy", ["PACK", "STRICT_SPREAD"])
def test_nothing_is_launched_for_a_group_that_cannot_be_completed(strategy):
    scene = Scene(TYPES, max_workers=2)
    scene.groups = [group(strategy, *[{"CPU": 16}] * 3)]
    assert scene.launches() == {}
    assert scene.plan().unmet == [
        f"the {strategy} placement group team of 3 bundles: max_workers is 2"
    ]


def test_idle_nodes_are_drained_longest_idle_first_down_to_min_workers():
    scene = Scene({"small": SMALL | {"min_workers": 2, "idle_timeout_s": 10}})
    nodes = [scene.run("small", idle=seconds) for seconds in (20, 30, 5)]
    scene.head.idle_seconds = 999
    [removal] = scene.plan().removals
    assert (removal.node_id, removal.reason) == (nodes[1].info.id, "idle for over 10 s")


def test_an_idle_node_that_a_pending_group_counts_on_is_kept():
    scene = Scene({"small": SMALL})
    scene.run("small", idle=999)
    scene.start("small")
    scene.groups = [group("STRICT_SPREAD", {"CPU": 1}, {"CPU": 1})]
    assert scene.plan()[:2] == ([], [])


def test_a_lowered_limit_takes_idle_nodes_at_once_and_never_a_busy_one():
    scene = Scene({"small": SMALL}, max_workers=1)
    idle = scene.run("small", idle=1)
    scene.run("small", busy=True)
    scene.run("small", busy=True)
    assert scene.removals() == {machine_of(idle): "there are more than max_workers"}


def test_broken_machines_are_terminated_and_replaced():
    scene = Scene({"small": SMALL | {"min_workers": 4}})
    scene.run("small").info.death = "was silent for 10 s"
    scene.start("small", "ended", "exit code 3")
    scene.start("small", seconds=JOIN_SECONDS + 1)
    scene.start("small", "pending", seconds=10 * JOIN_SECONDS)
    assert [(each.reason, each.fault) for each in scene.plan().removals] == [
        ("its node was silent for 10 s", "node died"),
        ("exit code 3", "no node"),
        ("its node did not join in 600 s", "no node"),
    ]
    assert scene.launches() == {"small": 3}


def test_a_pending_machine_is_cancelled_once_nothing_needs_it():
    scene = Scene({"small": SMALL})
    machine = scene.start("small", "pending", seconds=999)
    assert scene.removals() == {machine.id: "still pending, and no longer needed"}
    assert scene.want(1, CPU=1).removals() == {}


@pytest.mark.parametrize(("state", "expected"), [("running", {}), ("ended", {"small": 1})])
def test_a_machine_that_will_not_terminate_keeps_its_place_unless_it_has_ended(state, expected):
    scene = Scene({"small": SMALL}, max_workers=1).want(1, CPU=1)
    scene.start("small", state, action="terminating")
    assert scene.launches() == expected


def test_a_node_started_by_hand_gives_room_and_is_never_removed():
    scene = Scene(TYPES).want(1, CPU=1)
    scene.add_node({"CPU": 1}, {}, idle=999)
    scene.add_node({"CPU": 1}, {}, idle=999)
    assert scene.plan()[:2] == ([], [])


def test_a_node_without_the_label_is_known_by_its_machines_address():
    scene = Scene(TYPES)
    scene.start("small")
    scene.workers[0] = scene.workers[0]._replace(machine=Machine("m", "small", ip="10.0.0.1"))
    node = scene.add_node({"CPU": 2}, {}, idle=999)
    assert [removal.node_id for removal in scene.plan().removals] == [node.info.id]
