"""Control's monitor, its heartbeats and what it makes of repeats, with no processes."""

import logging

import pytest
from simulation.samples import actor_spec, amounts, new_job, node_info

from skate.control.control import Control
from skate.node.reports import Differences
from skate.wire import control_messages as c
from skate.wire.framing import FrameDecoder, frame
from skate.wire.packets import NOTHING, PROCESS_BITS, encode, ids_of
from skate.wire.records import FINISHED, LOST, RUNNING, Shape, TaskKind, TaskRow

DRIVER = 1 << PROCESS_BITS | 1
READER = -1
ONE_CPU, ONE_GPU = Shape(amounts(CPU=1)), Shape(amounts(GPU=1))


class Head:
    """Control with three nodes of two CPUs, and a job on the first."""

    def __init__(self):
        self.control = Control({}, node_timeout=10)
        self.ids = iter(ids_of(DRIVER))
        for number in (1, 2, 3):
            self.control.members.join(c.Join(node_info(number, CPU=2)))
            self.tell(number, c.Inventory({}, {}, []))
        self.tell(1, c.StartJob(next(self.ids), new_job(DRIVER), 1))
        self.job = self.control.jobs.running[1]

    def tell(self, node, message):
        """Return what control sends because of a message."""
        self.control.handle(node, *FrameDecoder().feed(frame(message)))
        self.stored, outgoing = self.control.finish_turn()
        return outgoing

    def wait(self, seconds, heard_from=(1, 2, 3), copies=()):
        for _ in range(seconds):
            self.control.tick(1)
            for node in heard_from:
                for receiver, sent in self.tell(node, c.Report(0)):
                    if isinstance(sent, c.Probe):
                        self.tell(receiver, c.Probed(sent.search, sent.ids, list(copies)))

    def add_task(self, node, state=RUNNING, **fields):
        kind = encode(TaskKind(1, DRIVER, "NORMAL_TASK", "f", "f"))
        row = TaskRow(next(self.ids), kind, NOTHING, 0, 0, state, node=node, **fields)
        self.tell(1, c.TaskRows(1, encode([row])))
        return row.id

    def places(self, *tasks):
        return [(row.state, row.node) for row in map(self.control.tasks.get, tasks)]

    def load(self):
        ((_, load),) = self.tell(READER, c.GetLoad(1))
        return load


@pytest.fixture
def head():
    return Head()


def test_a_node_that_pauses_for_less_than_the_timeout_loses_nothing(head):
    task = head.add_task(node=2)
    head.wait(9, heard_from=(1, 3))
    head.wait(20)
    assert head.places(task) == [(RUNNING, 2)]
    assert [node.info.death for node in head.load().nodes] == ["", "", ""]


def test_the_load_lists_only_the_latest_dead_nodes_unless_asked_for_all(head):
    members = head.control.members
    for number in range(4, 1010):
        members.join(c.Join(node_info(number)))
        members.declare_dead(number, "was stopped")
    members.declare_dead(2, "was stopped")
    head.control.finish_turn()
    assert [node.info.number for node in head.load().nodes] == [1, 2, 3, *range(11, 1010)]
    ((_, load),) = head.tell(READER, c.GetLoad(2, with_all_dead=True))
    assert len(load.nodes) == 1009


def test_the_sweep_marks_only_what_a_silent_node_took_with_it(head, caplog):
    lost = [head.add_task(2), head.add_task(2), head.add_task(2, FINISHED, blocks=(71,))]
    small, copied = head.add_task(2, FINISHED), head.add_task(2, FINISHED, blocks=(72,))
    elsewhere = [head.add_task(3), head.add_task(3, FINISHED, blocks=(73,))]
    with caplog.at_level(logging.WARNING, "skate"):
        head.wait(12, heard_from=(1, 3), copies=[72])
    assert head.places(*lost) == [(LOST, 0)] * 3
    assert head.places(small, copied) == [(FINISHED, 2)] * 2
    assert head.places(*elsewhere) == [(RUNNING, 3), (FINISHED, 3)]
    assert "node2: 2 unfinished tasks, and 1 whose results it held" in caplog.text


def test_one_failed_update_does_not_end_the_sweep(head, monkeypatch, caplog):
    tasks, update = [head.add_task(node=2) for _ in range(3)], head.control.tasks.update

    def fail_once(id, *conditions, **changes):
        if id == tasks[1]:
            raise OSError
        return update(id, *conditions, **changes)

    monkeypatch.setattr(head.control.tasks, "update", fail_once)
    head.wait(12, heard_from=(1, 3))
    assert head.places(*tasks) == [(LOST, 0), (RUNNING, 2), (LOST, 0)]
    assert f"Could not mark the task {tasks[1]:x}" in caplog.text


def test_a_dead_node_is_not_heard_and_cannot_rejoin(head):
    head.wait(12, heard_from=(1, 3))
    assert head.tell(2, c.JobEnded(1)) == []
    assert 1 in head.control.jobs.running
    info = node_info(2, CPU=2)
    info.number = 2
    assert isinstance(head.control.members.join(c.Join(info, head.control.session)), c.Expelled)


def test_a_heartbeat_carries_only_what_has_changed():
    report, want = Differences().report, c.Want(ONE_CPU, 3)
    first = report(0, False, {"CPU": 5, "disk": 1}, {ONE_CPU: want}, {7: 100})
    assert first == c.Report(0, False, {"CPU": 5, "disk": 1}, [want], {7: 100})
    assert report(0, False, {"CPU": 5, "disk": 1}, {ONE_CPU: want}, {7: 100}) == c.Report(0)
    changed = report(0, False, {"CPU": 5}, {}, {7: 100, 8: 101})
    assert changed == c.Report(0, False, {"disk": 0}, [c.Want(ONE_CPU, 0)], {8: 101})
    assert report(0, True, {"CPU": 5}, {}, {8: 101}) == c.Report(0, True, {"CPU": 5}, [], {8: 101})


def report_some_load(head):
    head.tell(2, c.Report(0, use=dict(amounts(CPU=2)), wants=[c.Want(ONE_CPU, 4)]))
    head.tell(3, c.Report(0, use=dict(amounts(CPU=1)), wants=[c.Want(ONE_GPU, 2)]))
    head.tell(3, c.Report(0, wants=[c.Want(ONE_CPU, 1)]))


def test_a_late_reader_sees_all_that_quiet_nodes_once_reported(head):
    report_some_load(head)
    head.wait(600)
    load = head.load()
    assert [node.total for node in load.nodes] == [dict(amounts(CPU=2))] * 3
    assert [node.free for node in load.nodes] == [dict(amounts(CPU=n)) for n in (2, 0, 1)]
    assert (load.waiting, load.infeasible) == ([(ONE_CPU, 5)], [(ONE_GPU, 2)])


def test_reading_the_load_changes_nothing(head):
    report_some_load(head)
    first = encode(head.load())
    assert head.stored == {}
    assert encode(head.load()) == first


def test_a_full_report_replaces_what_the_node_said_before(head):
    report_some_load(head)
    head.tell(3, c.Report(0, full=True))
    load = head.load()
    assert load.nodes[2].free == dict(amounts(CPU=2))
    assert (load.waiting, load.infeasible) == ([(ONE_CPU, 4)], [])


def test_no_other_node_hears_of_demand(head):
    sent = head.tell(2, c.Report(0, wants=[c.Want(ONE_CPU, 4)]))
    assert {node for node, message in sent if not isinstance(message, c.Members)} == {2}


def test_a_kill_that_is_sent_again_spares_the_next_incarnation(head):
    id = next(head.ids)
    head.tell(1, c.CreateActor(id, actor_spec(id, head.job, DRIVER, ONE_CPU, max_restarts=1)))
    kill = c.KillActor(next(head.ids), id, no_restart=False)
    assert (1, c.StopActor(id)) in head.tell(1, kill)
    head.tell(1, c.ActorExited(id, 0, "was killed", may_restart=True))
    assert (1, c.StopActor(id)) not in head.tell(1, kill)
    assert head.control.actors.living[id].life.restarts == 1
