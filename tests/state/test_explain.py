"""`explain`, `skate stack` and `skate debug`."""

import asyncio
import os
import sys

import pytest
from state_commands import as_json, skate
from support import get, hold_gil, wait_all, wait_until

import skate as ray
from skate.util import state
from skate.util.scheduling_strategies import PlacementGroupSchedulingStrategy


@pytest.fixture(autouse=True)
def _runtime(start_runtime):
    start_runtime(num_cpus=2, resources={"licence": 1})


@ray.remote
def echo(value=None):
    return value


@ray.remote
def hold(gate):
    gate.pass_through()


@ray.remote
class Holder:
    def __init__(self, value=None):
        self.value = value

    def wait(self, gate):
        gate.pass_through()

    def ping(self):
        pass


def says(subject, *phrases):
    """Wait for an explanation with the phrases, in their order."""
    seen = [""]

    def complete():
        rest = seen[0] = state.explain(subject)
        for phrase in phrases:
            _, found, rest = rest.partition(phrase)
            if not found:
                return False
        return True

    try:
        wait_until(complete, "it is explained", timeout=10)
    except AssertionError:
        pytest.fail(f"{phrases} are not all in:\n{seen[0]}")


def test_chain_of_arguments_leads_to_the_actor_that_holds_the_resource():
    owner = Holder.options(name="hog", resources={"licence": 1}, num_cpus=0).remote()
    get(owner.ping.remote())
    first = echo.options(name="first", resources={"licence": 1}).remote()
    last = echo.options(name="last").remote(echo.options(name="middle").remote(first))
    chain = ("task last", "result of middle", "task middle", first.hex(), "task first")
    says(last.task_id(), *chain, "actor Holder 'hog', holding {'licence': 1.0}")
    assert "1 x first PENDING_NODE_ASSIGNMENT" in skate("explain")


def test_tasks_that_hold_the_cpus_are_named(gate):
    refs = [hold.remote(gate) for _ in range(2)]
    gate.wait_for_arrivals(2)
    says(echo.remote().task_id(), "needs {'CPU': 1.0}", "2 x task hold, holding {'CPU': 1.0}")
    says(refs[0].task_id(), "has run for", "skate stack --pid")


def test_request_that_fits_nowhere_is_told_what_exists():
    says(echo.options(num_gpus=1).remote().task_id(), "'GPU': 1.0", "no node has", "'CPU': 2.0")
    says(Holder.options(label_selector={"zone": "z"}).remote(), "'zone': 'z'", "no node has")


def test_group_and_its_tasks_are_told_what_keeps_the_group_pending():
    first = ray.util.placement_group([{"CPU": 2}], name="first")
    get(first.ready())
    second = ray.util.placement_group([{"CPU": 1}], name="second")
    says(second, "second is PENDING", "bundle of the placement group first")
    task = echo.options(scheduling_strategy=PlacementGroupSchedulingStrategy(second)).remote()
    says(task.task_id(), "placement group second, which is PENDING", "group first")
    says(ray.util.placement_group([{"CPU": 1}] * 2, "STRICT_SPREAD"), "even if nothing else ran")


def test_call_is_told_which_call_is_ahead_and_an_actor_which_argument(gate):
    actor = Holder.remote()
    ahead = actor.wait.remote(gate)
    says(actor.ping.remote().task_id(), "behind Holder.wait", ahead.task_id().hex())
    says(Holder.remote(ahead), "waits for the argument", "result of Holder.wait")


def test_retries_and_failures_give_their_causes(runs):
    @ray.remote(max_retries=2, retry_exceptions=True)
    def unlucky():
        match runs.write():
            case 1:
                os._exit(7)
            case 2:
                raise OSError("disk on fire")
        raise ValueError("for good")

    ref = unlucky.remote()
    wait_all([ref])
    says(ref.task_id(), "failed", "for good", "attempt 3", "exited with code 7", "disk on fire")
    says(None, "1 x unlucky FAILED")


def test_dead_actor_gives_its_constructors_traceback():
    @ray.remote
    class Broken:
        def __init__(self):
            raise RuntimeError("no model file")

    broken = Broken.remote()
    says(broken, "is dead", "no model file")
    says(None, "actor Broken DEAD")


def test_object_names_who_keeps_it_alive(gate):
    ref = ray.put(b"x" * 200_000)
    keeper, outer = Holder.remote({"k": ref}), ray.put([ref])
    get(keeper.ping.remote())
    waiting = echo.options(resources={"absent": 1}).remote(ref)
    id = ref.hex()
    del ref
    says(id, "200,0", f"for the unfinished task {waiting.task_id().hex()}")
    says(id, "actor Holder", "as `self.value['k']`")
    says(id, f"inside the object {outer.hex()}")
    ray.cancel(waiting)
    del keeper, outer, waiting
    says(id, "has been freed")


def test_all_is_well_and_an_unknown_id():
    get(echo.remote())
    assert state.explain() == "Nothing is waiting, and nothing has failed."
    assert "knows no task" in skate("explain", "abc", status=1)


def test_stack_shows_threads_coroutines_and_a_worker_that_holds_its_gil(gate):
    @ray.remote
    def stubborn():
        gate.arrive()
        hold_gil(60)

    @ray.remote(num_cpus=0)
    class Dreamer:
        async def dream(self):
            gate.arrive()
            await asyncio.sleep(60)

    dreamer = Dreamer.remote()
    refs = [stubborn.remote(), hold.remote(gate), dreamer.dream.remote()]
    gate.wait_for_arrivals(3)
    for _ in range(2):
        stacks = {stack["title"].split(" (")[0]: stack["text"] for stack in as_json("stack")}
        assert "gate.pass_through()" in stacks["task hold"]
        assert "await asyncio.sleep(60)" in stacks["actor Dreamer"]
        assert stacks["task stubborn"].count("in stubborn") == 1
        assert "test_stack_shows" in stacks["driver"]
        assert "/skate/runtime/" not in stacks["task hold"]
    assert not ray.wait(refs, timeout=0)[0]


def test_breakpoint_can_be_attached_to_left_and_continued(capfd):
    @ray.remote
    def puzzled(x):
        y = x * 2
        breakpoint()
        y += 1
        return y

    assert skate("debug", status=1) == ""
    ref = puzzled.remote(20)
    wait_until(lambda: "skate debug" in capfd.readouterr().err, "the driver is told")
    # Since Python 3.13, pdb stops on the line of the breakpoint, and not after it.
    steps = "next\n" * (2 if sys.version_info >= (3, 13) else 1)
    first = skate("debug", typed=f"p y\n{steps}p y\n")
    assert "(Pdb) 40\n" in first and "(Pdb) 41\n" in first and "Detached" in first
    assert "Detached" not in skate("debug", typed="!y = 7\ncontinue\n")
    assert get(ref) == 7


def test_stepping_past_the_end_of_a_task_does_not_stop_the_next(capfd):
    @ray.remote(num_cpus=2)
    def step(stop):
        if stop:
            breakpoint()
        return os.getpid()

    ref = step.remote(True)
    wait_until(lambda: "skate debug" in capfd.readouterr().err, "the driver is told")
    assert "Detached" not in skate("debug", typed="next\n" * 5)
    assert get(step.remote(False)) == get(ref)
