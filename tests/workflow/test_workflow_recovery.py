"""Programs that die, or compete for one workflow."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import is_running, wait_until
from workflow_support import command

from skate import engine

EXAMPLES = Path(__file__).parents[2] / "examples" / "workflow"

only_on_skate = pytest.mark.skipif(engine.NAME != "skate", reason="it needs skate's own processes")

PROGRAM = """
    import sys
    from random import randint, random
    from support import Gate, Journal
    from workflow_support import held, noted
    from skate import workflow
    from skate.engine import ray

    storage, folder, action = sys.argv[1:]
    ray.init(address="local", num_cpus=1, include_dashboard=False)
    workflow.init(storage)

    class Model:
        __schema__ = f"as pydantic's, with an address: {id(sys)} {random()}"

    @ray.remote
    def first(names):
        return Journal(f"{folder}/runs").write([sorted(names), Model(), random(), randint(1, 9)])

    graph = held.bind(Gate(f"{folder}/gate"), first.bind({"a", "set", "of", "names"}))
    try:
        if action == "run":
            print("result", workflow.run(graph, workflow_id="w"))
        else:
            Gate(f"{folder}/start").pass_through()
            print("result", workflow.resume("w"))
    except workflow.WorkflowStillActiveError:
        print("taken")
"""


@pytest.fixture
def interrupted(new_storage, start_driver, tmp_path, gate):
    """A storage whose workflow `w` was killed in its second step."""
    storage = new_storage()
    driver = start_driver(PROGRAM, storage, tmp_path, "run")
    gate.wait_for_arrivals()
    assert "RUNNING" in command("list", "--storage", storage)
    driver.close()
    wait_until(lambda: "RESUMABLE" in command("list", "--storage", storage), "it is resumable")
    return storage


def test_running_the_program_again_resumes(interrupted, start_driver, tmp_path, gate, runs):
    gate.open()
    assert "result 1" in start_driver(PROGRAM, interrupted, tmp_path, "run").finish().stdout
    assert len(runs.read()) == 1


def test_of_processes_that_resume_at_once_one_drives(interrupted, start_driver, tmp_path, gate):
    start = type(gate)(tmp_path / "start")
    drivers = [start_driver(PROGRAM, interrupted, tmp_path, "resume") for _ in range(2)]
    start.wait_for_arrivals(2)
    start.open()
    wait_until(lambda: any("taken" in driver.stdout for driver in drivers), "one gives up")
    gate.open()
    assert sorted(driver.finish().stdout.strip() for driver in drivers) == ["result 1", "taken"]
    assert len(gate.arrivals()) == 2


def test_a_scripts_classes_are_the_same_in_its_next_run(new_storage, start_driver):
    source = """
        import dataclasses, enum, sys
        from skate import workflow
        from skate.engine import ray

        ray.init(address="local", num_cpus=1, include_dashboard=False)
        workflow.init(sys.argv[1])
        RUN = sys.argv[2]

        class Phase(enum.Enum):
            OPEN = 1

        @dataclasses.dataclass(frozen=True)
        class Item:
            name: str

            def run(self):
                return RUN

        @workflow.virtual_actor
        class Cart:
            def __init__(self, item):
                self.phase, self.items = Phase.OPEN, {item}

            def add(self, item):
                self.items.add(item)
                return self.phase is Phase.OPEN, self.items

        is_open, items = Cart.get_or_create("cart", Item("tea")).add.run(Item("tea"))
        assert is_open and items == {Item("tea")}, (is_open, items)
        if RUN == "first":
            workflow.run(ray.remote(lambda: Item("cup")).bind(), workflow_id="w")
        assert workflow.get_output("w") == Item("cup")
        print(workflow.get_output("w").run())
    """
    storage = new_storage()
    for run in ("first", "second"):
        assert start_driver(source, storage, run).finish().stdout.strip() == run


@only_on_skate
def test_a_program_for_ray_2_47_runs_unchanged(tmp_path):
    (tmp_path / "helper.py").write_text("def twice(n): return 2 * n")
    (tmp_path / "old.py").write_text(
        "import os, ray, helper\n"
        "from ray import workflow\n"
        "from ray.workflow.exceptions import WorkflowNotFoundError\n"
        "ray.init(storage='data')\n"
        "@ray.remote\n"
        f"def f(): return ray.get(ray.put(helper.twice(os.path.getsize(r'{tmp_path}/input'))))\n"
        "workflow.run(f.bind(), workflow_id='w')\n"
    )
    line = [sys.executable, "-m", "skate", "run", "old.py"]
    assert (
        "No such file" in subprocess.run(line, cwd=tmp_path, capture_output=True, text=True).stderr
    )
    (tmp_path / "input").write_text("abc")
    assert "SUCCESSFUL" in command("resume", "w", "--storage", str(tmp_path / "data"))


@only_on_skate
def test_on_a_cluster_a_workflow_outlives_its_program(start_cluster, start_driver, tmp_path, gate):
    source = """
        import os, sys
        import skate as ray
        from skate import workflow
        from skate.workflow import client
        from support import Gate
        from workflow_support import Counter, held, manager_pid

        client._IDLE_SECONDS, client._TRUSTED_SECONDS = 0.5, 0
        ray.init(sys.argv[1], storage=sys.argv[2])
        counter = Counter.get_or_create("c")

        @ray.remote(resources={"far": 1})
        def far(value):
            return counter.add.run(len(value))

        workflow.run_async(far.bind(held.bind(Gate(sys.argv[3]), bytes(2**21))), workflow_id="w")
        print(manager_pid())
    """
    cluster = start_cluster(1, {"num_cpus": 1, "resources": {"far": 1}})
    storage = str(tmp_path / "storage")
    manager = int(start_driver(source, cluster.address, storage, tmp_path / "gate").finish().stdout)
    gate.open()
    wait_until(lambda: not is_running(manager), "the idle manager ends")
    assert "SUCCESSFUL" in command("list", "--storage", storage)


@only_on_skate
@pytest.mark.slow
def test_random_kills(new_storage):
    script = Path(__file__).with_name("workflow_crashes.py")
    line = [sys.executable, script, "--rounds=3", "--storage", new_storage()]
    assert json.loads(subprocess.check_output(line))["rounds"] == 3


@only_on_skate
def test_the_example(tmp_path):
    line = [sys.executable, EXAMPLES / "orders.py", tmp_path]
    first, second = (subprocess.check_output(line, text=True) for _ in range(2))
    assert "charging" in first and "charging" not in second
    assert first.splitlines()[-1] == second.splitlines()[-1] == "shipped 3 items; 7 left in stock"
