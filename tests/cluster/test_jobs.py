"""Several jobs on one cluster, what outlives a job, and nodes that come late."""

import textwrap

import pytest
from drills import Counter, crash, hold, on, stored, wait_until_stored, where
from support import available, get, kill, stays_pending, wait_for_exit, wait_until

import skate as ray
from skate.util import get_placement_group, list_named_actors, placement_group
from skate.util.task_table import list_tasks

PRELUDE = """
import os, sys, time
import skate as ray
ray.init(sys.argv[1], namespace=sys.argv[2])

@ray.remote
class Tally:
    count = 0
    def add(self):
        self.count += 1
        return self.count
    def pid(self):
        return os.getpid()
"""


@pytest.fixture
def start_job(start_driver):
    def start(cluster, source, namespace="tests"):
        return start_driver(PRELUDE + textwrap.dedent(source), cluster.address, namespace)

    return start


def test_names_are_shared_within_a_namespace_and_apart_across_them(start_cluster, start_job):
    cluster = start_cluster(1, 1)
    mine = Counter.options(name="shared").remote(10)
    same = start_job(cluster, 'print(ray.get(ray.get_actor("shared").add.remote()))')
    assert same.finish().stdout == "11\n"
    source = """
        assert ray.util.list_named_actors() == []
        Tally.options(name="shared", lifetime="detached").remote()
        print(ray.get(ray.get_actor("shared", namespace="tests").add.remote()))
    """
    assert start_job(cluster, source, "other").finish().stdout == "12\n"
    assert get([mine.add.remote(), ray.get_actor("shared", "other").add.remote()]) == [13, 1]
    assert len(list_named_actors(all_namespaces=True)) == 2


@pytest.mark.parametrize("killed", [False, True])
def test_ended_job_leaves_only_what_is_detached(start_cluster, start_job, gate, killed):
    cluster = start_cluster(0, 3, 3)
    job = start_job(
        cluster,
        """
        make = ray.remote(lambda: bytes(2**23))
        kept = Tally.options(name="kept", lifetime="detached", num_cpus=1).remote()
        owned = Tally.options(name="owned", num_cpus=1).remote()
        groups = [ray.util.placement_group([{"CPU": 1}], name="kept", lifetime="detached")]
        groups.append(ray.util.placement_group([{"CPU": 1}]))
        values = [ray.put(bytes(2**23)), make.remote()]
        ray.get([kept.add.remote(), *values, *[group.ready() for group in groups]])
        endless = ray.remote(lambda: time.sleep(600)).remote()
        ray.util.task_table.list_tasks()
        print(ray.get_runtime_context().get_job_id(), ray.get(owned.pid.remote()), flush=True)
        while not os.path.exists("leave"):
            time.sleep(0.01)
        """,
    )
    job.wait_for_output("\n")
    job_id, pid = job.stdout.split()
    assert list_tasks(job_id=job_id)
    assert stored(cluster.nodes[0]) == 16
    if killed:
        kill(job.process.pid)
    (job.folder / "leave").touch()

    wait_for_exit(int(pid))
    wait_until(lambda: available("CPU") == 4, "only what is detached holds resources")
    wait_until_stored(cluster.nodes, [0, 0, 0])
    wait_until(lambda: not list_tasks(job_id=job_id), "the job's records are released")
    assert list_named_actors() == ["kept"]
    assert get(ray.get_actor("kept").add.remote()) == 2
    assert get_placement_group("kept").wait()


def test_detached_actor_restarts_after_its_job_and_its_creators_node_are_gone(start_cluster):
    def create():
        options = {"name": "kept", "lifetime": "detached", "max_restarts": -1}
        actor = Counter.options(resources={"perch": 1}, max_task_retries=-1, **options).remote(5)
        return get(actor.add.remote())

    perch = {"resources": {"perch": 1}}
    cluster = start_cluster(1, 1, perch)
    _, creator, host = cluster.nodes
    assert get(on(creator, Counter).remote().run.remote(create)) == 6
    ray.shutdown()
    cluster.connect("tests")
    crash(cluster, creator)
    assert get(ray.get_actor("kept").add.remote()) == 7
    crash(cluster, host)
    cluster.add_node(**perch)
    actor = ray.get_actor("kept")
    assert get(actor.add.remote()) == 6
    assert get(actor.run.remote(lambda: get(ray.remote(lambda: "child").remote()))) == "child"


def test_each_job_has_its_own_workers_and_sees_only_its_own_prints(start_cluster, start_job):
    cluster = start_cluster(0, 2)
    source = """
        shout = ray.remote(lambda word: print(word) or os.getpid())
        pids = ray.get([shout.remote(sys.argv[2]) for _ in range(20)])
        open("pids", "w").write(" ".join(map(str, pids)))
    """
    one, two = [job.finish() for job in [start_job(cluster, source, n) for n in ("one", "two")]]
    assert ("one" in one.stdout, "two" in one.stdout) == (True, False)
    assert ("one" in two.stdout, "two" in two.stdout) == (False, True)
    first, second = [set((job.folder / "pids").read_text().split()) for job in (one, two)]
    assert first.isdisjoint(second)


@pytest.mark.parametrize("head_cpus", [0, 1])
def test_job_with_an_endless_backlog_does_not_starve_another(start_cluster, start_job, head_cpus):
    cluster = start_cluster(head_cpus, 2)
    hog = start_job(
        cluster,
        """
        nap = ray.remote(lambda: time.sleep(0.05))
        refs = [nap.remote() for _ in range(20_000)]
        ray.get(refs[:12])
        print("busy", flush=True)
        ray.get(refs)
        """,
    )
    hog.wait_for_output("busy")
    get([where.remote() for _ in range(20)])
    get(on(cluster.nodes[1], where, num_cpus=2).remote())
    get(Counter.options(num_cpus=1).remote().add.remote())
    get(placement_group([{"CPU": 1}]).ready())
    assert hog.process.poll() is None


def test_late_node_takes_a_share_of_the_waiting_tasks(start_cluster, gate):
    cluster = start_cluster(1)
    refs = [hold.remote(gate) for _ in range(3)]
    gate.wait_for_arrivals()
    late = cluster.add_node(num_cpus=2)
    gate.wait_for_arrivals(3)
    gate.open()
    assert get(refs).count(late.node_id) == 2


def test_request_that_fits_nowhere_says_so_and_runs_when_a_node_comes(start_cluster, capfd):
    cluster = start_cluster(1, 2)
    needs = {"resources": {"rare": 1}}
    actor, group = Counter.options(**needs).remote(), placement_group([{"rare": 1}])
    refs = [where.options(**needs).remote(), actor.where.remote()]
    said = ""

    def has_said_all():
        nonlocal said
        said += capfd.readouterr().err
        return said.count("It will wait") >= 3

    wait_until(has_said_all, "each request is reported")
    for what in ("a task", "the actor Counter", "placement group"):
        [line] = [line for line in said.splitlines() if what in line]
        assert "'rare': 1.0" in line
        assert "'CPU': 2.0" in line
    assert stays_pending(*refs)
    late = cluster.add_node(num_cpus=2, resources={"rare": 3})
    assert get(refs) == [late.node_id] * 2
    get(group.ready())


def test_fallback_is_used_only_while_no_node_has_the_preferred_labels(start_cluster):
    cluster = start_cluster(1, {"labels": {"disk": "slow"}})
    fallback = [{"label_selector": {"disk": "slow"}}]
    choosy = where.options(label_selector={"disk": "fast"}, fallback_strategy=fallback)
    assert get(choosy.remote()) == cluster.nodes[1].node_id
    fast = cluster.add_node(labels={"disk": "fast"})
    wait_until(lambda: get(choosy.remote()) == fast.node_id, "the preferred node is used")
    crash(cluster, fast)
    assert get(choosy.remote()) == cluster.nodes[1].node_id


def test_actor_with_a_fraction_of_a_gpu_goes_where_one_device_has_room(start_cluster):
    cluster = start_cluster(*[{"num_cpus": 4, "num_gpus": 2}] * 2)
    *actors, extra = [Counter.options(num_gpus=0.6).remote() for _ in range(5)]
    get([actor.add.remote() for actor in actors])
    assert stays_pending(ref := extra.where.remote())
    late = cluster.add_node(num_gpus=1)
    assert get(ref) == late.node_id
