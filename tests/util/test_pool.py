import itertools
import multiprocessing
import os
import threading
import traceback
from collections import Counter

import pytest
from support import MOMENT, PATIENCE, is_running, kill, wait_for_exit, wait_until

from skate.exceptions import RayActorError
from skate.util.multiprocessing import Pool, TimeoutError
from skate.util.multiprocessing.pool import PoolTaskError

pytestmark = pytest.mark.usefixtures("runtime")


@pytest.fixture
def pool():
    with Pool(2) as pool:
        yield pool


def pid(_=None):
    return os.getpid()


def reciprocal(number):
    return 1 / number


def run(job):
    return job()


def test_apply_and_maps_give_results_in_order(pool):
    assert pool.apply(int, ("ff",), {"base": 16}) == 255
    assert pool.map(lambda x: -x, iter(range(1000))) == [-x for x in range(1000)]
    assert pool.map(str, range(7), chunksize=3) == list("0123456")
    assert pool.starmap(pow, [(2, 3), (3, 2)]) == [8, 9]
    assert pool.starmap_async(pow, [(2, 5)]).get() == [32]
    assert pool.map(str, []) == []
    assert pool.map_async(str, []).ready()


def test_default_pool_spreads_work_over_every_cpu():
    with Pool() as pool:
        assert list(Counter(pool.map(pid, range(160))).values()) == [40] * 4


def test_bad_arguments_are_named(pool):
    with pytest.raises(ValueError, match="processes is 0"):
        Pool(0)
    with pytest.raises(ValueError, match="the cluster has 4"):
        Pool(5)
    with pytest.raises(ValueError, match="chunksize is 0"):
        pool.map(str, [1], chunksize=0)
    with pytest.raises(TypeError, match="not iterable"):
        pool.imap(str, 3)


def test_error_has_its_own_type_and_shows_the_remote_frames(pool):
    result = pool.map_async(reciprocal, [1, 0, "x"])
    with pytest.raises(ZeroDivisionError) as caught:
        result.get()
    assert type(caught.value) is ZeroDivisionError
    assert "1 / number" in "".join(traceback.format_exception(caught.value))
    assert not result.successful()
    assert pool.apply(reciprocal, [2]) == 0.5


@pytest.mark.parametrize("callback", [None, print])
def test_result_can_be_asked_for_again_after_a_timeout(pool, gate, callback):
    result = pool.apply_async(gate.pass_through, callback=callback)
    result.wait(0.01)
    assert not result.ready()
    with pytest.raises(ValueError, match="not ready"):
        result.successful()
    with pytest.raises(multiprocessing.TimeoutError):
        result.get(timeout=0.01)
    gate.open()
    assert result.get(PATIENCE) is None
    assert result.successful()


def test_callback_gets_ordered_results_and_may_use_the_pool(pool):
    seen = []
    result = pool.map_async(str, range(9), 1, lambda all: seen.append(pool.apply("".join, [all])))
    result.wait()
    pool.map_async(str, [], callback=seen.append).wait()
    assert seen == ["012345678", []]


def test_error_callback_runs_once_without_waiting_for_the_rest(pool, gate):
    results, errors = [], []
    jobs = [lambda: 1 / 0, gate.pass_through, lambda: 1 / 0]
    result = pool.map_async(run, jobs, 1, results.append, errors.append)
    wait_until(lambda: errors, "the error is reported")
    gate.open()
    result.wait()
    assert results == []
    assert [type(error.underlying) for error in errors] == [ZeroDivisionError]


def test_failing_callback_is_printed_and_harms_nothing(pool, capsys):
    seen = []
    assert pool.apply_async(int, callback=reciprocal).get() == 0
    pool.apply_async(int, callback=seen.append).wait()
    assert seen == [0]
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_callback_thread_ends_with_its_pool():
    with Pool(1) as pool:
        threads = []
        pool.apply_async(int, callback=lambda _: threads.append(threading.current_thread())).wait()
    del pool
    wait_until(lambda: not threads[0].is_alive(), "the thread ends")


@pytest.mark.parametrize("chunksize", [1, 7, None])
def test_imaps_give_every_result(pool, chunksize):
    assert list(pool.imap(abs, range(0, -50, -1), chunksize)) == list(range(50))
    assert sorted(pool.imap_unordered(abs, iter(range(50)), chunksize)) == list(range(50))
    assert list(pool.imap(abs, [], chunksize)) == []


def test_imap_reads_only_as_far_as_it_needs(pool):
    numbers = itertools.count()
    assert len(list(itertools.islice(pool.imap_unordered(abs, numbers), 5))) == 5
    assert next(numbers) == 5 + 2


def test_imap_gives_an_error_in_place_of_a_failed_result(pool):
    first, failure, last = pool.imap(reciprocal, [1, 0, 2], chunksize=3)
    assert (first, last) == (1, 0.5)
    assert isinstance(failure, PoolTaskError)
    assert isinstance(failure.underlying, ZeroDivisionError)


def test_slow_call_holds_back_only_ordered_results(gate):
    jobs = [gate.pass_through, int, float, str]
    with Pool(2) as one, Pool(2) as other:
        ordered, unordered = one.imap(run, jobs), other.imap_unordered(run, jobs)
        assert [unordered.next(PATIENCE) for _ in range(3)] == [0, 0.0, ""]
        with pytest.raises(TimeoutError):
            ordered.next(timeout=MOMENT)
        gate.open()
        assert list(ordered) == [None, 0, 0.0, ""]
        assert list(unordered) == [None]


def test_imap_can_be_read_after_close(pool):
    results = pool.imap(pid, range(10))
    pool.close()
    pool.join()
    pids = list(results)
    assert len(pids) == 10
    for process in pids:
        wait_for_exit(process)


def test_each_process_is_initialized_and_replaced_after_its_quota():
    with Pool(2, os.putenv, ("SIDE", "set"), maxtasksperchild=2) as pool:
        seen = pool.map(lambda _: (pid(), os.system('test "$SIDE" = set')), range(8), chunksize=1)
    assert list(Counter(seen).values()) == [2] * 4
    assert {status for _, status in seen} == {0}


def test_replacement_waits_for_the_process_before_it(gate):
    with Pool(1, maxtasksperchild=1) as pool:
        first, second = pool.apply_async(gate.pass_through), pool.apply_async(pid)
        [first_pid] = gate.wait_for_arrivals()
        second.wait(MOMENT)
        assert not second.ready()
        gate.open()
        assert first.get() is None
        assert second.get() != first_pid


def test_failing_initializer_fails_the_constructor():
    with pytest.raises(RayActorError, match="ZeroDivisionError"):
        Pool(1, reciprocal, [0])


def test_killed_process_fails_its_work(pool, gate):
    errors = []
    result = pool.apply_async(gate.pass_through, error_callback=errors.append)
    kill(*gate.wait_for_arrivals())
    with pytest.raises(RayActorError):
        result.get(PATIENCE)
    assert len(errors) == 1


def test_join_waits_for_work_and_callbacks(pool):
    pids = []
    for _ in range(20):
        pool.apply_async(pid, callback=pids.append)
    with pytest.raises(ValueError, match="still running"):
        pool.join()
    pool.close()
    with pytest.raises(ValueError, match="not running"):
        pool.apply(pid)
    pool.join()
    assert len(pids) == 20
    wait_until(lambda: not any(map(is_running, pids)), "the processes end")


@pytest.mark.parametrize("close_first", [False, True])
def test_terminate_stops_running_work(pool, gate, close_first):
    result = pool.apply_async(gate.pass_through)
    [process] = gate.wait_for_arrivals()
    if close_first:
        pool.close()
    pool.terminate()
    pool.join()
    wait_for_exit(process)
    with pytest.raises(RayActorError):
        result.get(PATIENCE)


def test_pool_starts_a_runtime_of_its_own_size(start_driver):
    driver = start_driver("""
        import skate as ray
        from skate.util.multiprocessing import Pool

        with Pool(3, ray_address="local", ray_remote_args={"num_cpus": 1}) as pool:
            context = ray.get_runtime_context
            assigned = pool.apply(lambda: context().get_assigned_resources())
            print(ray.cluster_resources()["CPU"], assigned["CPU"])
    """)
    assert driver.finish().stdout.split()[-2:] == ["3.0", "1.0"]


@pytest.mark.parametrize("chunksize", [1, 2, 7])
def test_small_chunks_that_travel_together_keep_their_turns_and_order(chunksize):
    with Pool(3) as pool:
        numbers, pids = zip(*pool.map(lambda n: (n, pid()), range(200), chunksize), strict=True)
    assert numbers == tuple(range(200))
    assert len(set(pids)) == 3
    assert pids == tuple(pids[n // chunksize % 3 * chunksize] for n in numbers)


def test_map_raises_the_error_of_the_earliest_item(pool):
    with pytest.raises(ZeroDivisionError):
        pool.map(reciprocal, [1, 0, "x", *[1] * 100], chunksize=1)
