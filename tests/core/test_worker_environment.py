"""The environment variables that tasks and actors find."""

import os
import subprocess

import pytest
from samples import Counter, call
from support import get, kill

import skate as ray

pytestmark = pytest.mark.usefixtures("_job")


@pytest.fixture(scope="module")
def _job():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FROM_SHELL", "shell")
        ray.init(address="local", num_cpus=4, runtime_env=variables(STAGE="job", REGION="north"))
    yield
    ray.shutdown()


def variables(**values):
    return {"env_vars": values}


def read(*names):
    return [os.environ.get(name) for name in names]


def test_workers_have_the_drivers_environment_and_the_jobs_variables():
    for target in (call, Counter.remote().call):
        assert get(target.remote(os.getenv, "FROM_SHELL")) == "shell"
        assert get(target.remote(os.getenv, "STAGE")) == "job"


def test_own_variables_merge_with_the_jobs_key_by_key():
    own = variables(STAGE="own", EXTRA="1")
    counter = Counter.options(runtime_env=own).remote()
    for target in (call.options(runtime_env=own), counter.call):
        assert get(target.remote(read, "STAGE", "REGION", "EXTRA")) == ["own", "north", "1"]


def test_children_inherit_variables_and_can_add_their_own():
    def spawn():
        counter = Counter.options(runtime_env=variables(EXTRA="child")).remote()
        return ray.get([each.remote(read, "STAGE", "EXTRA") for each in (call, counter.call)])

    found = get(call.options(runtime_env=variables(STAGE="parent")).remote(spawn))
    assert found == [["parent", None], ["parent", "child"]]


def test_worker_serves_only_one_environment():
    def identify():
        return os.getpid(), os.environ["STAGE"]

    stages = ["job", "one", "two"] * 10
    targets = {name: call.options(runtime_env=variables(STAGE=name)) for name in ("one", "two")}
    found = get([targets.get(stage, call).remote(identify) for stage in stages])
    assert [stage for _, stage in found] == stages
    assert len(set(found)) == len({pid for pid, _ in found})


def test_variables_reach_subprocesses():
    task = call.options(runtime_env=variables(STAGE="two words"))
    assert get(task.remote(subprocess.getoutput, "printenv STAGE")) == "two words"


def test_variable_can_refer_to_the_one_it_replaces():
    task = call.options(runtime_env=variables(FROM_SHELL="${FROM_SHELL}:more"))
    assert get(task.remote(os.getenv, "FROM_SHELL")) == "shell:more"


def test_variables_that_act_at_interpreter_start_take_effect(tmp_path):
    (tmp_path / "only_on_the_path.py").write_text("ANSWER = 42")
    task = call.options(runtime_env=variables(PYTHONPATH=str(tmp_path)))
    assert get(task.remote(lambda: __import__("only_on_the_path").ANSWER)) == 42

    seeded = ray.remote(max_calls=1, runtime_env=variables(PYTHONHASHSEED="0"))(lambda: hash("a"))
    other = seeded.options(runtime_env=variables(PYTHONHASHSEED="1"))
    assert get(seeded.remote()) == get(seeded.remote()) != get(other.remote())


def test_restarted_actor_keeps_its_variables():
    options = {"max_restarts": 1, "max_task_retries": 1, "runtime_env": variables(STAGE="own")}
    counter = Counter.options(**options).remote()
    kill(get(counter.pid.remote()))
    assert get(counter.call.remote(os.getenv, "STAGE")) == "own"


def test_runtime_context_shows_the_merged_environment():
    def current():
        return ray.get_runtime_context().runtime_env["env_vars"]

    assert current() == {"STAGE": "job", "REGION": "north"}
    task = call.options(runtime_env=ray.runtime_env.RuntimeEnv(env_vars={"STAGE": "own"}))
    assert get(task.remote(current)) == {"STAGE": "own", "REGION": "north"}


@pytest.mark.parametrize(
    ("cpus", "threads"), [(0, "1"), (0.5, "1"), (1, "1"), (2.5, "2"), (3, "3")]
)
def test_omp_threads_follow_the_cpus(cpus, threads):
    assert get(call.options(num_cpus=cpus).remote(os.getenv, "OMP_NUM_THREADS")) == threads
    counter = Counter.options(num_cpus=cpus).remote()
    assert get(counter.call.remote(os.getenv, "OMP_NUM_THREADS")) == threads


def test_omp_threads_chosen_by_the_user_win():
    task = call.options(num_cpus=2, runtime_env=variables(OMP_NUM_THREADS="7"))
    assert get(task.remote(os.getenv, "OMP_NUM_THREADS")) == "7"
