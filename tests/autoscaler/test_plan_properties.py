"""Seeded random clusters, with control's own placement as the judge of what fits."""

import copy
import random
from collections import Counter

import pytest
from autoscaler.snapshots import Scene, amounts, group, shape

from skate.autoscaler.backlog import Backlog, Need
from skate.control import packing
from skate.control.books import Books
from skate.wire.shapes import fits, selects

SEEDS = range(150)
STRATEGIES = ["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"]


def some_needs(rng):
    needs = {"CPU": rng.choice([0.5, 1, 1, 2, 3, 6])}
    if rng.random() < 0.25:
        needs["GPU"] = rng.choice([0.25, 0.4, 0.6, 1, 2])
    if rng.random() < 0.3:
        needs["memory"] = rng.randint(1, 12)
    return needs


def some_selector(rng):
    return rng.choice([{}, {}, {}, {"zone": "a"}, {"zone": "!a"}, {"zone": "in(a,b)"}])


def some_scene(seed, roomy=False):
    rng, types = random.Random(seed), {}
    for name in "wxyz"[: rng.randint(1, 4)]:
        resources = {"CPU": rng.choice([2, 4, 8, 16]), "GPU": rng.choice([0, 0, 1, 4])}
        types[name] = {
            "resources": resources | {"memory": rng.choice([8, 32])},
            "labels": {"zone": rng.choice("abc")},
            "min_workers": rng.choice([0, 0, 1]),
            "max_workers": 999 if roomy else rng.randint(1, 8),
        }
    limits = (999, 999) if roomy else (rng.randint(4, 12), rng.choice([0, 1, 999]))
    scene = Scene(types, max_workers=limits[0], upscaling_speed=limits[1])
    for name in rng.choices(list(types), k=rng.randint(0, 4)):
        if rng.random() < 0.3:
            scene.start(name, rng.choice(["pending", "running"]))
        else:
            idle = rng.choice([0, 0, 5, 999])
            scene.run(name, busy=not idle, idle=idle)
    for _ in range(rng.randint(0, 5)):
        scene.want(rng.randint(1, 6), some_selector(rng), **some_needs(rng))
    for _ in range(rng.randint(0, 2)):
        bundles = [some_needs(rng) for _ in range(rng.randint(1, 3))]
        selectors = [some_selector(rng) for _ in bundles]
        scene.groups.append(group(rng.choice(STRATEGIES), *bundles, selectors=selectors))
    if rng.random() < 0.3:
        scene.requested = [(shape(**some_needs(rng)), rng.randint(1, 8))]
    return scene, rng


def counts_of(scene):
    return Counter(worker.machine.node_type for worker in scene.workers)


def launch_all(scene):
    return [scene.start(name) for name, count in scene.launches().items() for _ in range(count)]


def test_limits_hold_and_only_idle_nodes_are_drained():
    for seed in SEEDS:
        scene, _ = some_scene(seed)
        config, before, decided = scene.config, counts_of(scene), scene.plan()
        launched = Counter(scene.launches())
        removed = Counter(removal.machine.node_type for removal in decided.removals)
        assert not launched or (before + launched).total() <= config.max_workers, seed
        for name, spec in config.available_node_types.items():
            assert not launched[name] or before[name] + launched[name] <= spec.max_workers, seed
            assert not removed[name] or before[name] - removed[name] >= spec.min_workers, seed
            if (before + launched).total() < config.max_workers:
                assert before[name] + launched[name] >= spec.min_workers, seed
        idle = {node.info.id for node in scene.nodes[1:] if node.idle_seconds}
        assert {removal.node_id for removal in decided.removals} <= idle | {""}, seed
        assert all(each.reason for each in (*decided.launches, *decided.removals)), seed


def test_the_plan_changes_no_input_and_does_not_depend_on_their_order():
    for seed in SEEDS:
        scene, rng = some_scene(seed)
        before = copy.deepcopy((scene.config, scene.load(), scene.workers))
        decided = scene.plan()
        assert (scene.config, scene.load(), scene.workers) == before, seed
        rng.shuffle(scene.workers)
        rng.shuffle(scene.wants)
        assert scene.plan()[:2] == decided[:2], seed


@pytest.mark.parametrize("roomy", [True, False])
def test_once_its_nodes_are_starting_the_plan_launches_no_more(roomy):
    for seed in SEEDS:
        scene, _ = some_scene(seed, roomy)
        # With other nodes on their way too, the packing may differ and want one more.
        scene.workers = [w for w in scene.workers if w.machine.id in scene.plan().nodes]
        scene.requested = []
        for spec in scene.config.available_node_types.values():
            spec.min_workers = 0
        launch_all(scene)
        assert scene.launches() == {}, seed


def test_with_a_plain_type_for_it_work_without_gpus_launches_no_gpu_node():
    for seed in SEEDS:
        rng = random.Random(seed)
        types = {
            "plain": {"resources": {"CPU": 6, "memory": 12}, "max_workers": rng.randint(1, 3)},
            "gpu": {"resources": {"CPU": rng.choice([6, 64]), "GPU": 1}, "priority": 9},
        }
        scene = Scene(types)
        for _ in range(4):
            scene.want(rng.randint(1, 20), **some_needs(rng) | {"GPU": 0})
        scene.groups = [group(rng.choice(["PACK", "STRICT_SPREAD"]), *[{"CPU": 2}] * 3)]
        assert list(scene.launches()) == ["plain"], seed


def place_as_control_would(scene, books):
    """Start what fits, for good, as actors do."""
    for node in scene.nodes:
        if node.info.number not in books:
            books[node.info.number] = Books(node.info, 0)
            if not node.free:
                books[node.info.number].commit(tuple(node.total.items()))
    for pending in list(scene.groups):
        if chosen := packing.plan(pending.spec, {}, list(books.values()), Books.free):
            scene.groups.remove(pending)
            for index, number in chosen.items():
                books[number].commit(pending.spec.bundles[index])
    for index, (wanted, count) in enumerate(scene.wants):
        for each in books.values():
            while (
                count and selects(*wanted.selectors, each.info) and each.room_for(wanted.resources)
            ):
                each.commit(wanted.resources)
                count -= 1
        scene.wants[index] = (wanted, count)
    for node in scene.nodes:
        each = books[node.info.number]
        node.free = {name: each.free(name) for name in node.total}
        sizes = range(node.total.get("GPU", 0), 0, -500)
        node.gpu_room = next((size for size in sizes if each.devices_suffice(size)), 0)


def test_whatever_some_type_can_hold_is_running_after_a_few_rounds():
    for seed in SEEDS:
        scene, _ = some_scene(seed, roomy=True)
        books = {}
        for _ in range(8):
            for machine in {
                w.machine for w in scene.workers if w.machine.id not in scene.plan().nodes
            }:
                scene.join(machine)
            place_as_control_would(scene, books)
            if not launch_all(scene):
                break
        else:
            pytest.fail(f"seed {seed} keeps launching")
        # Three fresh nodes of each type would hold anything that can be held at all.
        for name in list(scene.config.available_node_types) * 3:
            scene.run(name)
        left = (len(scene.groups), list(scene.wants))
        place_as_control_would(scene, books)
        assert (len(scene.groups), scene.wants) == left, seed


def test_the_backlog_fills_a_node_as_trying_every_request_in_turn_would():
    for seed in SEEDS:
        rng = random.Random(seed)
        sizes = [{name: rng.randint(1, 9) for name in "abc"} for _ in range(40)]
        counts = Counter(map(amounts, sizes))
        room = dict(amounts({name: rng.randint(1, 30) for name in "abc"}))
        expected, left = Counter(), dict(room)
        for request in sorted(counts.elements(), reverse=True):
            if fits(request, left):
                expected[request] += 1
                left = {name: left[name] - amount for name, amount in request}
        picks = Backlog((Need(request), n) for request, n in counts.items()).pick(room, {})
        assert {family.need(size).amounts: n for family, size, n in picks} == expected, seed
        assert room == left, seed
