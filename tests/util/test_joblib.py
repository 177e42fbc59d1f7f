import itertools
import multiprocessing
import os
import threading
import time

import joblib
import numpy as np
import pytest
from joblib import Parallel, delayed
from support import MOMENT, wait_until

import skate as ray
from skate.util.joblib import register_ray

pytestmark = pytest.mark.usefixtures("runtime")
EVERY_WAY = pytest.mark.parametrize("return_as", ["list", "generator", "generator_unordered"])


@pytest.fixture(autouse=True)
def _backend():
    register_ray()
    with joblib.parallel_config(backend="ray"):
        yield


def task_id():
    return ray.get_runtime_context().get_task_id()


@EVERY_WAY
@pytest.mark.parametrize("count", [0, 1, 3000])
def test_every_result_comes_back(return_as, count):
    results = list(Parallel(2, return_as=return_as)(delayed(abs)(-n) for n in range(count)))
    assert (sorted(results) if "unordered" in return_as else results) == list(range(count))


def test_negative_n_jobs_counts_back_from_the_clusters_cpus():
    assert [joblib.effective_n_jobs(n) for n in (-1, -2, -9, 7)] == [4, 3, 1, 7]
    with pytest.raises(ValueError, match="n_jobs is 0"):
        Parallel(0)([])


def test_quick_calls_share_tasks_and_slow_ones_do_not():
    quick = Parallel(2)(delayed(task_id)() for _ in range(2000))
    slow = Parallel(2)(delayed(lambda: time.sleep(0.03) or task_id())() for _ in range(10))
    assert None not in quick and len(set(quick)) < 500
    assert len(set(slow)) == 10


def test_no_more_than_n_jobs_run_at_once(gate):
    results = Parallel(2, return_as="generator")(delayed(gate.pass_through)() for _ in range(6))
    gate.wait_for_arrivals(2)
    time.sleep(MOMENT)
    assert len(gate.arrivals()) == 2
    gate.open()
    gate.wait_for_arrivals(6)  # The work goes on while nobody reads.
    assert list(results) == [None] * 6


def test_two_generators_can_be_read_in_turn():
    def count(sign):
        return Parallel(2, return_as="generator")(delayed(int)(sign * n) for n in range(200))

    assert [a + b for a, b in zip(count(1), count(-1), strict=True)] == [0] * 200


@EVERY_WAY
def test_error_is_raised_at_once_and_cancels_the_rest(gate, return_as):
    def fail():
        gate.wait_for_arrivals()
        raise KeyError("lost")

    with Parallel(2, return_as=return_as) as parallel:
        with pytest.raises(KeyError, match="lost"):
            list(parallel([delayed(gate.pass_through)(), delayed(fail)()]))
        wait_until(lambda: ray.available_resources().get("CPU") == 4, "the other call ends")
        assert list(parallel([delayed(int)("7")])) == [7]


@EVERY_WAY
@pytest.mark.parametrize("place", [0, 100])
def test_unpicklable_argument_is_an_error(return_as, place):
    items = itertools.chain(range(place), [threading.Lock()])
    with pytest.raises(TypeError, match="pickle"):
        list(Parallel(2, return_as=return_as)(delayed(str)(item) for item in items))


@EVERY_WAY
def test_timeout(gate, return_as):
    with pytest.raises(multiprocessing.TimeoutError):
        list(Parallel(2, timeout=0.05, return_as=return_as)([delayed(gate.pass_through)()]))


def test_remote_args_are_the_tasks_options():
    calls = [delayed(lambda: ray.get_runtime_context().get_assigned_resources())()]
    with joblib.parallel_config(backend="ray", ray_remote_args={"num_cpus": 2}):
        assert Parallel(2)(calls) == [{"CPU": 2}]
        assert Parallel(2, ray_remote_args={"num_cpus": 3})(calls) == [{"CPU": 3}]
    assert Parallel(2)(calls) == [{"CPU": 1}]


def test_nested_calls_are_tasks_even_when_outer_ones_fill_the_cluster():
    def outer():
        return os.getpid(), Parallel(2)(delayed(os.getpid)() for _ in range(3))

    for parent, children in Parallel(-1)(delayed(outer)() for _ in range(4)):
        assert len(children) == 3 and parent not in children


def test_large_argument_is_pickled_once(runs):
    class Counted(np.ndarray):
        def __reduce_ex__(self, protocol):
            runs.write()
            return np.asarray(self).__reduce_ex__(protocol)

    table = np.arange(100_000).view(Counted)
    calls = [delayed(np.take)(table, n) for n in range(20)]
    calls += [delayed(np.take)(a=table, indices=n) for n in range(20, 40)]
    assert Parallel(2, batch_size=3)(calls) == list(range(40))
    assert len(runs.read()) == 1


def test_different_large_arguments_are_kept_apart():
    calls = (delayed(np.max)(np.full(20_000, n)) for n in range(40))
    assert Parallel(2)(calls) == list(range(40))


@EVERY_WAY
def test_error_in_the_input_reaches_the_caller(return_as):
    calls = (delayed(abs)(1 // (100 - n)) for n in range(200))
    with pytest.raises(ZeroDivisionError):
        list(Parallel(2, return_as=return_as)(calls))


def test_calls_of_one_batch_may_differ_in_every_part():
    calls = [delayed(int)(), delayed(pow)(2, 3), delayed(int)("f", base=16), delayed(len)([4])]
    assert Parallel(2, batch_size=4)(calls * 4) == [0, 8, 15, 1] * 4
