"""Control's counts of tasks, with no processes."""

from simulation.samples import new_job, node_info

from skate.control.control import Control
from skate.wire import control_messages as c
from skate.wire.packets import NOTHING, encode
from skate.wire.records import FINISHED, TaskKind, TaskRow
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
