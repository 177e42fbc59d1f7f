"""What the autoscaler remembers, on a made-up clock."""

from pathlib import Path

import msgspec
from autoscaler.snapshots import SMALL, Scene, shape

from skate.autoscaler.fleet import RETRY_SECONDS, Fleet
from skate.autoscaler.records import Report, Request


def fleet_of(**small):
    scene = Scene({"small": SMALL | small}, idle_timeout_minutes=0)
    return scene, Fleet(scene.config)


def test_a_machine_counts_from_its_launch_even_where_a_listing_is_older_than_it():
    scene, fleet = fleet_of(min_workers=1)
    [machine], _ = fleet.decide(scene.load(), [], 0)
    fleet.listed([], asked_at=1, now=1)
    fleet.launched(machine.id, "", 3)
    fleet.listed([], asked_at=2, now=4)
    assert fleet.decide(scene.load(), [], 4) == ([], [])
    assert fleet.report([], 4).types[0].starting == 1


def test_failures_double_the_pause_up_to_a_limit_and_a_node_that_joins_ends_it():
    scene, fleet = fleet_of(min_workers=2)
    tries = []
    for now in range(1000):
        machines, _ = fleet.decide(scene.load(), [], now)
        tries += [now] * bool(machines)
        for machine in machines:
            fleet.launched(machine.id, "no quota", now)
            fleet.terminated(machine.id, "", now)
        fleet.listed([], now, now)
    assert tries == [0, 5, 15, 35, 75, 155, 315, 615, 915]
    assert fleet.report([], 1000).types[0].failure == "no quota"

    [machine, _], _ = fleet.decide(scene.load(), [], 1215)
    scene.join(machine)
    fleet.decide(scene.load(), [], 1216)
    assert fleet.report([], 1216).types[0].failure == ""


def test_a_changed_file_ends_the_pause():
    scene, fleet = fleet_of(min_workers=1)
    [machine], _ = fleet.decide(scene.load(), [], 0)
    fleet.launched(machine.id, "no such partition", 0)
    fleet.follow(scene.config)
    assert len(fleet.decide(scene.load(), [], 1)[0]) == 1
    assert fleet.report([], 1).types[0].failure == ""


def test_a_machine_whose_node_has_joined_runs_though_it_was_last_listed_as_queued():
    scene, fleet = fleet_of()
    scene.join(machine := scene.start("small", "pending", "Priority"))
    fleet.listed([machine], 0, 0)
    fleet.decide(scene.load(), [], 0)
    assert [(row.state, row.note) for row in fleet.report([], 0).machines] == [("running", "")]


def test_nodes_that_keep_dying_young_are_replaced_ever_more_slowly_until_one_lasts():
    scene, fleet = fleet_of(min_workers=1, max_workers=1)
    tries, nodes = [], []
    for now in range(200):
        machines, removals = fleet.decide(scene.load(), [], now)
        for node in nodes[:6]:
            node.info.death = "was killed"
        for machine in machines:
            tries.append(now)
            nodes.append(scene.join(machine))
            fleet.launched(machine.id, "", now)
            fleet.listed([machine], now, now)
        for removal in removals:
            fleet.terminated(removal.machine.id, "", now)
            fleet.listed([], now, now)
        if now == 100:
            assert "die young" in fleet.report([], now).types[0].failure
    assert tries == [0, 3, 6, 13, 25, 47, 89]
    assert fleet.report([], 200).types[0].failure == ""


def test_a_machine_that_vanishes_before_it_joins_is_a_failure():
    scene, fleet = fleet_of(min_workers=1)
    [machine], _ = fleet.decide(scene.load(), [], 0)
    fleet.launched(machine.id, "", 1)
    fleet.listed([], 2, 2)
    assert fleet.decide(scene.load(), [], 2) == ([], [])
    assert "gone before" in fleet.report([], 2).types[0].failure


def test_work_that_only_one_snapshot_shows_as_waiting_launches_nothing():
    scene, fleet = fleet_of()
    scene.add_node({"CPU": 2}, {}, busy=True)
    for now, (count, launched) in enumerate([(2, 0), (0, 0), (6, 0), (4, 2), (4, 0)]):
        scene.wants = [(shape(CPU=1), count)]
        assert len(fleet.decide(scene.load(), [], now)[0]) == launched


def test_a_node_that_refuses_to_drain_is_asked_again_later_and_noted_once():
    scene, fleet = fleet_of()
    machine = scene.start("small")
    scene.join(machine, idle=1)
    fleet.listed([machine], 0, 0)
    for now in (0, RETRY_SECONDS):
        assert len(fleet.decide(scene.load(), [], now)[1]) == 1
        assert fleet.decide(scene.load(), [], now)[1] == []
        fleet.refused(machine.id, "has tasks", now)
        assert fleet.decide(scene.load(), [], now + 1)[1] == []
    assert [each.reason for each in fleet.decisions] == ["idle for over 0 s", "its node has tasks"]


def test_a_failed_termination_is_tried_again_ever_more_seldom():
    scene, fleet = fleet_of()
    machine = scene.start("small")
    scene.join(machine).info.death = "was silent"
    tries = []
    for now in range(40):
        fleet.listed([machine], now, now)
        for _ in fleet.decide(scene.load(), [], now)[1]:
            tries.append(now)
            fleet.terminated(machine.id, "no route to host", now)
    assert tries == [0, 5, 15, 35]
    assert [each.reason for each in fleet.decisions] == ["its node was silent", "no route to host"]


def test_records_of_the_first_format_still_open():
    stored = msgspec.json.decode(Path(__file__).with_name("records-1.json").read_bytes())
    assert msgspec.convert(stored["request"], Request).shapes == [(shape({"zone": "a"}, CPU=1), 3)]
    report = msgspec.convert(stored["report"], Report)
    assert (report.types[0].running, report.decisions[0].reason) == (1, "min_workers is 1")
    assert report.warnings(report.time + 1) == []
    assert "not to be running" in report.warnings(report.time + 60)[0]
