import asyncio
import concurrent.futures
import functools
import operator
import os
import threading

import pytest
from support import PATIENCE, wait_until

import skate as ray
from skate.util import Executor

pytestmark = pytest.mark.usefixtures("runtime")


def test_any_callable_runs_as_a_task_with_the_options():
    with Executor(num_cpus=0.5) as executor:
        resources = executor.submit(lambda: ray.get_runtime_context().get_assigned_resources())
        partial = executor.submit(functools.partial(int, base=2), "101")
        pid = executor.submit(os.getpid)
    assert resources.result(0) == {"CPU": 0.5}
    assert partial.result(0) == 5
    assert pid.result(0) != os.getpid()


def test_a_function_is_pickled_once_but_an_object_at_each_call(runs):
    class Counted:
        def __reduce__(self):
            return int, (runs.write(),)

    counted, items = Counted(), []

    def function():
        return counted

    with Executor() as executor:
        assert [executor.submit(function).result(PATIENCE) for _ in range(3)] == [1, 1, 1]
        before = executor.submit(items.count, 1)
        items.append(1)
        after = executor.submit(items.count, 1)
    assert (before.result(0), after.result(0)) == (0, 1)


@pytest.mark.parametrize("max_workers", [None, 1])
def test_every_failure_arrives_through_the_future(max_workers):
    with Executor(max_workers) as executor:
        raised = executor.submit(operator.truediv, 1, 0)
        refused = [executor.submit(id, threading.Lock()) for _ in range(1100)]
        fine = executor.submit(abs, -1)
    assert isinstance(raised.exception(0), ZeroDivisionError)
    assert all("pickle" in str(future.exception(0)) for future in refused)
    assert fine.result(0) == 1


@pytest.mark.parametrize("chunksize", [1, 7])
def test_map_keeps_order_and_stops_at_the_shortest(chunksize):
    with Executor(2) as executor:
        products = executor.map(operator.mul, range(50), range(30), chunksize=chunksize)
        assert list(products) == [n * n for n in range(30)]


def test_calls_beyond_max_workers_wait_and_can_be_cancelled(gate):
    executor = Executor(2)
    futures = [executor.submit(gate.pass_through) for _ in range(5)]
    gate.wait_for_arrivals(2)
    assert [future.running() for future in futures] == [True, True, False, False, False]
    assert (futures[0].cancel(), futures[2].cancel()) == (False, True)
    executor.shutdown(wait=False, cancel_futures=True)
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(int)
    gate.open()
    assert not concurrent.futures.wait(futures, PATIENCE).not_done
    assert [future.cancelled() for future in futures] == [False, False, True, True, True]
    assert len(gate.arrivals()) == 2


def test_without_max_workers_cancel_interrupts_the_task(gate, runs):
    def hold():
        try:
            gate.pass_through()
        except KeyboardInterrupt:
            runs.write("interrupted")
            raise

    with Executor() as executor:
        future = executor.submit(hold)
        gate.wait_for_arrivals()
        assert future.cancel()
    assert wait_until(runs.read, "the task ends") == ["interrupted"]


def test_an_event_loop_can_use_it():
    async def main(executor):
        loop = asyncio.get_running_loop()
        return await asyncio.gather(*(loop.run_in_executor(executor, pow, n, 2) for n in range(4)))

    with Executor() as executor:
        assert asyncio.run(main(executor)) == [0, 1, 4, 9]


@pytest.mark.parametrize("name", ["max_workers", "num_returns", "no_such_option"])
def test_a_bad_argument_is_named(name):
    with pytest.raises(ValueError, match=name):
        Executor(**{name: 0})
