"""Control's counts of tasks and its notices, with no processes."""

from simulation.samples import actor_spec, amounts, group_spec, new_job, node_info

from skate.control.control import Control
from skate.wire import control_messages as c
from skate.wire.packets import NOTHING, PROCESS_BITS, encode
from skate.wire.records import FINISHED, Shape, TaskKind, TaskRow, user_space
from skate.wire.state_messages import CountTasks


def test_rows_that_are_sent_again_after_a_lost_connection_count_once():
    control = Control(None)
    node = control.members.join(c.Join(node_info(1, CPU=1))).number
    control.handle(node, c.StartJob(1, new_job(driver=1), 1, "", ""))
    kind = encode(TaskKind(1, 1, "NORMAL_TASK", "f", "f"))
    for serial in (1, 2, 1, 2, 3):
        rows = encode([TaskRow(serial, kind, NOTHING, 0, 0, FINISHED)])
        control.handle(node, c.TaskRows(1, encode([]), rows, {kind: 1}, {}, 1, serial))
    control.handle(-1, CountTasks(2))
    ((*_, counts),) = control.finish_turn()[1][-1][1].counts
    assert counts[FINISHED] == 3


def test_under_an_autoscaler_work_that_fits_nowhere_is_told_of_once_and_late():
    control, job, shape = Control(None), new_job(), Shape(amounts(GPU=1))
    node = control.members.join(c.Join(node_info(1, CPU=1))).number
    job.driver = node << PROCESS_BITS
    for message in (
        c.Inventory({}, {}, []),
        c.KvPut(1, user_space(b"dashboard"), b"autoscaler/report", b"", True),
        c.StartJob(2, job, 1, "", ""),
        c.Report(0, True, {}, [c.Want(shape, 1)], {}),
    ):
        control.handle(node, message)
    control.handle(node, c.CreateActor(3, actor_spec(4, job, job.driver, shape)))
    control.handle(node, c.CreateGroup(5, group_spec(6, job.id, [shape.resources], "PACK")))
    said = []
    for second in range(1, 9):
        control.tick(1)
        for _, message in control.finish_turn()[1]:
            if text := getattr(message, "text", "") or getattr(message, "problem", ""):
                said.append((second, "The autoscaler" in text))
    assert said == [(3, True)] * 3
