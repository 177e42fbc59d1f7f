"""`Cluster` starts and kills real nodes, and leaves nothing behind."""

import os
import signal

import psutil
import pytest
from support import get, is_running, kill, wait_until

import skate as ray
from skate.cluster_utils import Cluster


@pytest.fixture(autouse=True)
def temp_dir(tmp_path, monkeypatch):
    (tmp_path / "temp").mkdir()
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path / "temp"))
    monkeypatch.setenv("RAY_AUTH_TOKEN", os.urandom(16).hex())
    return tmp_path / "temp"


@pytest.fixture
def empty_cluster(temp_dir):
    before = set(psutil.Process().children())
    cluster = Cluster()
    yield cluster
    ray.shutdown()
    cluster.shutdown()
    assert set(psutil.Process().children()) <= before
    assert not os.listdir(temp_dir)


@ray.remote
def node_id():
    return ray.get_runtime_context().get_node_id()


def living():
    return {node["NodeID"] for node in ray.nodes() if node["Alive"]}


def test_nodes_have_rays_defaults_and_run_tasks(empty_cluster):
    cluster = empty_cluster
    assert (cluster.address, cluster.list_all_nodes()) == (None, [])
    head = cluster.add_node(include_dashboard=False)
    others = [cluster.add_node(wait=False, resources={f"r{i}": 1}) for i in range(3)]
    cluster.wait_for_nodes()
    assert (cluster.head_node, cluster.worker_nodes) == (head, set(others))
    assert cluster.address == cluster.gcs_address == others[0].gcs_address

    assert ray.init("auto")["node_id"] == head.unique_id
    assert ray.cluster_resources()["CPU"] == 4
    assert ray.cluster_resources()["object_store_memory"] == 4 * 150 * 2**20
    assert get(node_id.options(resources={"r2": 1}).remote()) == others[2].node_id


@pytest.mark.parametrize("graceful", [True, False])
def test_removed_node_is_dead(empty_cluster, graceful):
    head, other = empty_cluster.add_node(), empty_cluster.add_node()
    empty_cluster.connect()
    empty_cluster.remove_node(other, allow_graceful=graceful)
    assert not is_running(other.pid)
    empty_cluster.wait_for_nodes()
    assert living() == {head.node_id}
    with pytest.raises(ValueError, match="not in this cluster"):
        empty_cluster.remove_node(other)
    with pytest.raises(ValueError, match="connected to that node"):
        empty_cluster.remove_node(head)
    empty_cluster.shutdown()
    assert not ray.is_initialized()


def test_node_that_crashed_is_missed(empty_cluster):
    empty_cluster.add_node()
    kill(empty_cluster.add_node().pid)
    empty_cluster.connect()
    wait_until(lambda: len(living()) == 1, "the death is known")
    assert not empty_cluster.remaining_processes_alive()
    with pytest.raises(TimeoutError, match="1 nodes live and not 2"):
        empty_cluster.wait_for_nodes(timeout=0)


def test_control_restarts_with_its_state(empty_cluster):
    @ray.remote
    class Counter:
        count = 0

        def add(self):
            self.count += 1
            return self.count

    cluster = empty_cluster
    nodes = [cluster.add_node(), cluster.add_node()]
    cluster.connect()
    counter = Counter.options(name="counter").remote()
    assert get(counter.add.remote()) == 1
    pid = cluster.control_pid
    cluster.kill_control()
    assert not is_running(pid)
    assert cluster.control_pid is None
    cluster.restart_control()
    assert get(ray.get_actor("counter").add.remote()) == 2
    assert living() == {node.node_id for node in nodes}


def test_killed_head_can_be_replaced(empty_cluster):
    head, other = empty_cluster.add_node(), empty_cluster.add_node(resources={"other": 1})
    empty_cluster.remove_node(head, allow_graceful=False)
    assert empty_cluster.add_node().address == head.address
    empty_cluster.connect()
    assert get(node_id.options(resources={"other": 1}).remote()) == other.node_id


@pytest.mark.parametrize(
    ("arguments", "error"), [({"num_cpu": 1}, TypeError), ({"num_cpus": -1}, ValueError)]
)
def test_bad_node_leaves_nothing(temp_dir, arguments, error):
    with pytest.raises(error, match="num_cpu"):
        Cluster(initialize_head=True, head_node_args=arguments)
    assert not os.listdir(temp_dir)


@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 9)"])
def test_cluster_ends_with_its_creator_and_not_with_a_fork(start_driver, temp_dir, ending):
    driver = start_driver(f"""
        import os, sys
        from skate.cluster_utils import Cluster

        cluster = Cluster(initialize_head=True)
        crashed = cluster.add_node()
        if not os.fork():
            sys.exit()
        os.wait()
        cluster.wait_for_nodes()
        crashed.kill_raylet()
        cluster.connect()
        {ending}
    """)
    driver.finish(0 if ending == "pass" else -signal.SIGKILL)
    wait_until(lambda: not driver.processes(), "the processes end")
    wait_until(lambda: not os.listdir(temp_dir), "the files are gone")
