"""Control is killed and started again from its stored state, in SQLite and in Redis."""

import shutil
import socket
import subprocess

import pytest
import redis
from drills import Counter, hold, ids, inside, living, make, on, summary, where
from support import available, get, kill, require, wait_for_exit, wait_until

import skate as ray
from skate import exceptions
from skate.util import get_placement_group, placement_group, placement_group_table, task_table


@pytest.fixture(scope="module")
def redis_url(tmp_path_factory):
    require(shutil.which("redis-server"), "redis-server")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    folder = tmp_path_factory.mktemp("redis")
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as server:

        def answers():
            with socket.socket() as sock:
                return sock.connect_ex(("127.0.0.1", port)) == 0

        try:
            wait_until(answers, "Redis answers")
            yield f"redis://127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.fixture(params=["sqlite", "redis"])
def storage(request):
    if request.param == "sqlite":
        return None
    with redis.Redis.from_url(url := request.getfixturevalue("redis_url")) as client:
        client.flushall()
    return url


def test_nodes_actors_names_groups_and_jobs_survive(start_cluster, storage):
    cluster = start_cluster(1, 2, storage=storage)
    group = placement_group([{"CPU": 1}] * 2, "STRICT_SPREAD", name="group")
    pending = placement_group([{"CPU": 4}])
    actor = inside(group, Counter, 1, name="counter", num_cpus=1).remote()
    waiting = Counter.options(resources={"late": 1}).remote()
    assert get(actor.add.remote()) == 1
    job, groups = ray.get_runtime_context().get_job_id(), placement_group_table()

    for _ in range(2):
        cluster.restart_control()
        assert living() == ids(cluster.nodes)
    assert get(ray.get_actor("counter").add.remote()) == 2
    assert (get_placement_group("group"), placement_group_table()) == (group, groups)
    assert available("CPU") == 1
    assert [
        record.job_id for record in task_table.list_tasks() if record.type == "DRIVER_TASK"
    ] == [job]
    get(inside(group, where).remote())

    cluster.add_node(num_cpus=4, resources={"late": 1})
    get([pending.ready()])
    ray.util.remove_placement_group(pending)
    assert get(waiting.add.remote()) == 1
    ray.shutdown()
    ray.init(cluster.address)
    assert ray.get_runtime_context().get_job_id() != job


def test_calls_and_transfers_go_on_while_control_is_down(start_cluster, storage, gate):
    cluster = start_cluster(1, 2, storage=storage)
    far = cluster.nodes[1]
    actor, running = on(far, Counter).remote(), on(far, hold).remote(gate)
    get([actor.add.remote(), on(far, make).remote(0)])
    gate.wait_for_arrivals()
    cluster.kill_control()
    gate.open()
    assert get(running) == far.node_id
    assert get([actor.add.remote() for _ in range(100)])[-1] == 101
    assert get(on(far, make).remote(3, 8)).max() == 3
    assert get(summary.remote(make.remote(4))) == (4, 4)
    cluster.restart_control()
    assert task_table.get_task(running.task_id()).state == "FINISHED"


def test_what_happens_during_an_outage_takes_effect_afterwards(start_cluster, storage, gate):
    cluster = start_cluster(1, 2, 1, storage=storage)
    _, far, doomed = cluster.nodes
    retrying = {"max_restarts": 1, "max_task_retries": 1}
    crashed, moved = [on(node, Counter, True, **retrying).remote() for node in (far, doomed)]
    dropped, lost = on(far, Counter).remote(), on(doomed, hold, True).remote(gate)
    pids = get([actor.pid.remote() for actor in (crashed, dropped, moved)])
    gate.wait_for_arrivals()

    cluster.kill_control()
    kill(pids[0])
    del dropped
    cluster.remove_node(doomed, allow_graceful=False)
    gate.open()
    new, group = Counter.remote(), placement_group([{"CPU": 1}])
    refs = [crashed.add.remote(), moved.add.remote(), new.add.remote()]
    others = [group.ready(), lost, where.options(num_cpus=0.5, label_selector={"x": "!y"}).remote()]
    cluster.restart_control()

    assert get(refs) == [1, 1, 1]
    get(others)
    wait_for_exit(pids[1])
    assert doomed.node_id not in living()


def test_actor_that_died_just_before_the_crash_stays_dead(start_cluster, runs):
    @ray.remote
    class Brief:
        def __init__(self):
            runs.write()

        def leave(self):
            ray.actor.exit_actor()

    cluster = start_cluster(1, 1)
    actor = on(cluster.nodes[1], Brief, name="brief").remote()
    with pytest.raises(exceptions.ActorDiedError):
        get(actor.leave.remote())
    cluster.restart_control()
    assert ray.util.list_named_actors() == []
    assert len(runs.read()) == 1


def test_job_that_ends_during_an_outage_is_released(start_cluster):
    cluster = start_cluster(1, 1)
    actor = on(cluster.nodes[1], Counter, num_cpus=1).remote()
    pid = get(actor.pid.remote())
    get(placement_group([{"CPU": 1}]).ready())
    cluster.kill_control()
    ray.shutdown()
    cluster.restart_control()
    wait_for_exit(pid)
    cluster.connect()
    wait_until(lambda: available("CPU") == 2, "the job's resources are free")


def test_running_tasks_return_to_the_table_and_subscribers_are_told(start_cluster, gate):
    cluster = start_cluster(1, 1)
    ref = on(cluster.nodes[1], hold).remote(gate)
    wait_until(lambda: task_table.list_tasks(state="RUNNING", function="hold"), "the task runs")
    subscription = task_table.Subscription()
    cluster.restart_control()
    with pytest.raises(exceptions.RaySystemError, match="restarted"):
        subscription.poll(30)
    [record] = wait_until(
        lambda: task_table.list_tasks(state="RUNNING", function="hold"), "the task is listed again"
    )
    assert (record.task_id, record.node_id) == (ref.task_id().hex(), cluster.nodes[1].node_id)
