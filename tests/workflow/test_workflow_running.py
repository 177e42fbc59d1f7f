"""Graphs, their arguments and options, continuations and events."""

import asyncio
import dataclasses
import os
import threading
import time

import numpy as np
import psutil
import pytest
from workflow_support import add, database_of, get, held, manager_pid, noted, serial_of

from skate import workflow
from skate.engine import NAME, ray
from skate.workflow.event_listener import TimerListener

pytestmark = pytest.mark.usefixtures("storage")


@ray.remote
def echo(*args, **kwargs):
    return args, kwargs


@ray.remote
def factorial(n, so_far=1):
    return workflow.continuation(factorial.bind(n - 1, so_far * n)) if n else so_far


@ray.remote
def fail(error):
    raise error


class OddError(Exception):
    def __init__(self, *, code):
        super().__init__(f"code {code}")
        self.code = code


def test_a_step_that_feeds_several_runs_once(runs):
    shared = noted.bind(runs, "shared", 5)
    assert workflow.run(add.bind(add.bind(shared, 1), add.bind(shared, shared))) == 16
    assert runs.read() == ["shared"]


def test_a_step_inside_containers_arrives_as_a_reference_and_runs_once(runs):
    @dataclasses.dataclass
    class Box:
        content: object

    @ray.remote
    def unpack(direct, nested, *, box):
        return direct, ray.get(nested["list"]), ray.get(box.content)

    shared = noted.bind(runs, "shared", 5)
    graph = unpack.bind(shared, {"list": [shared, add.bind(shared, 1)]}, box=Box(shared))
    assert workflow.run(graph) == (5, [5, 6], 5)
    assert runs.read() == ["shared"]


def test_a_step_that_continuations_capture_runs_once(runs):
    shared = add.bind(noted.bind(runs, "shared", 5), 0)
    unused = noted.bind(runs, "unused")

    @ray.remote
    def go_on(extra):
        if extra < 0:
            return workflow.continuation(unused)
        return workflow.continuation(add.bind(shared, extra) if extra else shared)

    assert workflow.run(add.bind(go_on.bind(0), go_on.bind(1), go_on.bind(shared))) == 21
    assert runs.read() == ["shared"]


def test_keywords_keep_their_order_and_inputs_fill_the_graph():
    with ray.dag.InputNode() as given:
        graph = echo.bind(given[0], [given.x], z=add.bind(given[1], 1), a=given["x"])
    args, kwargs = workflow.run(graph, 1, 2, x=3)
    assert (args, list(kwargs.items())) == ((1, [3]), [("z", 3), ("a", 3)])
    with pytest.raises(ValueError, match="input 'x'"):
        workflow.run(graph, 1, 2)
    with ray.dag.InputNode() as given:
        graph = ray.dag.MultiOutputNode([add.bind(given, 1), add.bind(given, 2)])
    assert workflow.run(graph, 10) == [11, 12]


def test_arguments_are_captured_when_the_workflow_starts(gate):
    items = [1]
    ref = workflow.run_async(echo.bind(items, held.bind(gate)))
    items.append(2)
    gate.open()
    assert get(ref) == (([1], 1), {})


def test_a_graph_may_be_deeper_than_the_stack():
    node = 0
    for _ in range(1200):
        node = add.bind(node, 1)
    assert workflow.run(node) == 1200


@pytest.mark.parametrize("size", [100, 2**18], ids=["small", "large"])
def test_a_shared_reference_is_stored_once(storage, name, size):
    @ray.remote
    def total(direct, nested, depth):
        if depth:
            return workflow.continuation(total.bind(nested[0], nested, depth - 1))
        return int(direct.sum() + ray.get(nested[0]).sum())

    ref = ray.put(np.ones(size))
    graph = add.bind(*(total.bind(ref, [ref], depth) for depth in range(4)))
    assert workflow.run(graph, workflow_id=name) == 8 * size
    with database_of(storage) as database:
        parts = database.rows("SELECT data FROM parts WHERE workflow = ?", serial_of(storage, name))
    assert sum(data is None or np.ones(size).tobytes() in data for (data,) in parts) == 1


def test_references_in_results_outlive_their_maker(name):
    @ray.remote
    def make():
        return {"ref": ray.put([ray.put(np.arange(200_000))])}

    @ray.remote
    def hand_on(made):
        return made["ref"]

    workflow.run(hand_on.bind(make.bind()), workflow_id=name)
    assert ray.get(ray.get(workflow.get_output(name))[0]).sum() == np.arange(200_000).sum()


def test_a_step_may_use_an_actor():
    @ray.remote(num_cpus=0)
    class Doubler:
        def double(self, value):
            return 2 * value

    actor = Doubler.remote()

    @ray.remote
    def use(given):
        return ray.get(actor.double.remote(given.double.remote(1)))

    assert workflow.run(use.bind(actor)) == 4
    ray.kill(actor)


def test_tail_recursion_and_other_recursion():
    @ray.remote
    def fibonacci(n):
        if n < 2:
            return n
        return workflow.continuation(add.bind(fibonacci.bind(n - 1), fibonacci.bind(n - 2)))

    @ray.remote
    def depth(n):
        return workflow.continuation(add.bind(depth.bind(n - 1), 1)) if n else 0

    assert workflow.run(factorial.bind(10)) == 3628800
    assert workflow.run(fibonacci.bind(7)) == 13
    assert workflow.run(depth.bind(400)) == 400


@pytest.mark.slow
@pytest.mark.skipif(NAME != "skate", reason="Ray's own memory varies by more than this allows")
def test_tail_recursion_takes_bounded_memory():
    @ray.remote
    def loop(n, pid, sizes, *ballast):
        if n % 400 == 0:
            sizes = (*sizes, psutil.Process(pid).memory_info().rss)
        ballast = [os.urandom(2000) for _ in range(20)]
        return workflow.continuation(loop.bind(n - 1, pid, sizes, *ballast)) if n else sizes

    before, after = workflow.run(loop.bind(500, manager_pid(), ()))
    assert after - before < 400 * 20 * 2000 / 4  # A quarter of what the arguments would take.


def test_outside_a_workflow_a_continuation_simply_executes():
    assert get(factorial.remote(3)) == 6
    assert workflow.continuation(add.bind(1, 2)) == 3
    with pytest.raises(TypeError, match="not a int"):
        workflow.continuation(3)


def test_a_failure_names_the_step_and_keeps_its_cause(name):
    with pytest.raises(workflow.WorkflowExecutionError, match=r"(?s)fail failed.*code 7") as caught:
        workflow.run(add.bind(fail.bind(OddError(code=7))), workflow_id=name)
    assert caught.value.__cause__.code == 7
    assert workflow.get_status(name) == workflow.FAILED
    with pytest.raises(workflow.WorkflowExecutionError, match="code 7"):
        get(workflow.get_output_async(name))


def test_catch_exceptions_gives_a_pair_also_through_continuations():
    @workflow.options(catch_exceptions=True)
    @ray.remote
    def outer(depth, error):
        if depth:
            return workflow.continuation(outer.bind(depth - 1, error))
        return workflow.continuation(add.bind(fail.bind(error), 1)) if error else "fine"

    assert workflow.run(outer.bind(0, None)) == ("fine", None)
    assert workflow.run(echo.bind(outer.bind(3, None))) == ((("fine", None),), {})
    ((value, error),), _ = workflow.run(echo.bind(outer.bind(3, KeyError("k"))))
    assert value is None and isinstance(error, KeyError)
    catching = add.options(**workflow.options(catch_exceptions=True))
    with pytest.raises(workflow.WorkflowExecutionError, match="of another"):
        workflow.run(catching.bind(fail.bind(ValueError("of another step"))))


@pytest.mark.parametrize(
    ("options", "tries"),
    [
        ({}, 1),
        ({"retry_exceptions": True}, 4),
        ({"retry_exceptions": [LookupError], "max_retries": 1}, 2),
        ({"retry_exceptions": [OSError]}, 1),
    ],
)
def test_retries_of_exceptions_keep_one_idempotency_key(runs, options, tries):
    @ray.remote
    def flaky():
        runs.write(workflow.idempotency_key())
        raise KeyError("again")

    with pytest.raises(workflow.WorkflowExecutionError) as caught:
        workflow.run(flaky.options(**options).bind())
    assert isinstance(caught.value.__cause__, KeyError)
    assert runs.read() == runs.read()[:1] * tries


def test_each_step_of_each_workflow_has_a_key_of_its_own(name):
    key = ray.remote(lambda: workflow.idempotency_key())
    first, _ = workflow.run(echo.bind(key.bind(), key.bind()), workflow_id=name)
    workflow.delete(name)
    second, _ = workflow.run(echo.bind(key.bind(), key.bind()), workflow_id=name)
    assert len({*first, *second}) == 4
    with pytest.raises(RuntimeError, match="only in a step"):
        workflow.idempotency_key()


def test_a_crash_is_retried_and_is_not_an_exception_to_catch(runs):
    @ray.remote(max_retries=1)
    def crash(times):
        return "survived" if runs.write() > times else os._exit(1)

    assert workflow.run(crash.bind(1)) == "survived"
    with pytest.raises(workflow.WorkflowExecutionError, match="WorkerCrashedError"):
        workflow.run(crash.options(**workflow.options(catch_exceptions=True)).bind(9))
    assert len(runs.read()) == 4


def test_options_add_to_the_decorators_and_reach_the_engine(name):
    @workflow.options(task_id="first", metadata={"team": "a"})
    @ray.remote(num_cpus=2)
    def cpus():
        return ray.get_runtime_context().get_assigned_resources()["CPU"]

    renamed = cpus.options(num_cpus=3, **workflow.options(task_id="second"))
    assert workflow.run(echo.bind(cpus.bind(), renamed.bind()), workflow_id=name) == ((2, 3), {})
    assert workflow.get_metadata(name, "second")["user_metadata"] == {"team": "a"}
    assert get(cpus.remote()) == 2


def test_mistakes_are_refused_before_anything_is_stored(name):
    @ray.remote
    class Actor:
        def method(self): ...

    lock = threading.Lock()
    for error, text, graph in [
        (TypeError, r"made with \.bind", 3),
        (TypeError, "virtual actor", Actor.bind().method.bind()),
        (TypeError, "missing a required argument: 'n'", factorial.bind()),
        (TypeError, "Cannot store the function", ray.remote(lambda: lock).bind()),
        (ValueError, "several results", add.options(num_returns=2).bind()),
    ]:
        with pytest.raises(error, match=text):
            workflow.run(graph, workflow_id=name)
    for text, arguments in [
        ("must be a dict", {"metadata": 3, "workflow_id": name}),
        ("JSON", {"metadata": {"a": {1}}, "workflow_id": name}),
        ("printable", {"workflow_id": ""}),
        ("printable", {"workflow_id": "a\0"}),
    ]:
        with pytest.raises(ValueError, match=text):
            workflow.run(add.bind(), **arguments)
    with pytest.raises(ValueError, match="'name' is not an option"):
        workflow.options(name="x")
    assert name not in dict(workflow.list_all())


def test_a_result_or_an_error_that_cannot_be_pickled_is_explained():
    with pytest.raises(workflow.WorkflowExecutionError, match="result cannot be stored"):
        workflow.run(ray.remote(lambda: threading.Lock()).bind())

    @ray.remote
    def raise_a_lock():
        raise ValueError("locked", threading.Lock())

    with pytest.raises(workflow.WorkflowExecutionError, match=r"ValueError.*locked"):
        workflow.run(raise_a_lock.bind())


def test_sleep_and_timers_wait():
    started = time.time()
    ended = workflow.run(ray.remote(lambda _: time.time()).bind(workflow.sleep(0.2)))
    assert ended - started >= 0.2
    workflow.run(workflow.wait_for_event(TimerListener, ended + 0.1))
    assert time.time() >= ended + 0.09


def test_an_event_is_acknowledged_only_once_it_is_durable(gate, runs, name):
    class Listener(workflow.EventListener):
        async def poll_for_event(self, topic, *, prefix):
            while not gate.is_open():
                await asyncio.sleep(0.01)
            return prefix + topic

        async def event_checkpointed(self, event):
            stats = workflow.get_metadata(name, "Listener.poll")["stats"]
            runs.write(f"{event} {'end_time' in stats}")

    event = workflow.wait_for_event(Listener, "orders", prefix="new ")
    ref = workflow.run_async(echo.bind(event), workflow_id=name)
    gate.open()
    assert get(ref) == (("new orders",), {})
    assert runs.read() == ["new orders True"]
    with pytest.raises(TypeError, match="not a subclass"):
        workflow.wait_for_event(dict)


def test_the_steps_of_ray_1(runs, name):
    @workflow.step
    def one():
        runs.write("one")
        return 1

    @workflow.step(max_retries=1)
    def total(values):
        if runs.write("total") == 2:
            raise ConnectionError
        return sum(values)

    @workflow.step
    def count_down(n):
        return count_down.step(n - 1) if n else "go"

    shared = one.step()
    graph = total.options(name="sum", catch_exceptions=True).step([shared, shared, 3])
    assert graph.run(name) == (5, None)
    assert runs.read() == ["one", "total", "total"]
    assert workflow.get_output(name, task_id="sum") == (5, None)
    assert get(count_down.step(3).run_async()) == "go"
    with pytest.raises(TypeError, match=r"one\.step"):
        one()
    with pytest.raises(ValueError, match="num_cpuz"):
        one.options(num_cpuz=1)


def test_a_worker_finds_its_engine_without_the_variable():
    @ray.remote(runtime_env={"env_vars": {"SKATE_ENGINE": ""}})
    def engine_here():
        from skate import engine

        return os.environ["SKATE_ENGINE"], engine.NAME

    assert workflow.run(engine_here.bind()) == ("", ray.__name__)
