"""Storing values and waiting for them."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from samples import Counter, call, echo, fail, gated
from support import MIB, PATIENCE, Gate, get, wait_all

import skate as ray
from skate.exceptions import GetTimeoutError

pytestmark = pytest.mark.usefixtures("runtime")


@pytest.mark.parametrize("value", [None, False, 2**100, -0.5, "é\ud800", b"", (), {1: {2}}, 1j])
def test_value_comes_back_equal_and_of_the_same_type(value):
    for copy in get([ray.put(value), echo.remote(value)]):
        assert copy == value
        assert type(copy) is type(value)


@pytest.mark.parametrize("padding", [0, MIB])
def test_put_captures_the_value_and_each_get_gives_a_copy(padding):
    items = [bytes(padding)]
    ref = ray.put(items)
    items.append("after put")
    get(ref).append("after get")
    assert len(get(ref)) == 1


def test_get_keeps_the_order_and_repeats_of_its_list(gate):
    slow, quick = gated.remote(gate, "slow"), echo.remote("quick")
    get(quick)
    gate.open()
    assert get([slow, quick, slow]) == ["slow", "quick", "slow"]
    assert ray.get([]) == []


@pytest.mark.parametrize("timeout", [0, 0.05])
def test_get_times_out_and_leaves_the_task_running(gate, timeout):
    ref = gated.remote(gate, "late")
    for refs in (ref, [ray.put(1), ref]):
        with pytest.raises(GetTimeoutError):
            ray.get(refs, timeout=timeout)
    gate.open()
    assert ray.get(ref) == "late"
    assert ray.get(ref, timeout=0) == "late"


def test_get_with_a_timeout_of_minus_one_waits_without_limit(gate):
    threading.Timer(0.05, gate.open).start()
    assert ray.get(gated.remote(gate, "late"), timeout=-1) == "late"


def test_get_in_a_task_times_out(gate):
    with pytest.raises(GetTimeoutError):
        ray.get(call.remote(lambda refs: ray.get(refs, timeout=0.05), [gated.remote(gate)]))


@pytest.mark.parametrize("poll", ["get", "wait"])
def test_polling_with_a_zero_timeout_makes_progress(poll):
    def is_ready(ref):
        if poll == "wait":
            return ray.wait([ref], timeout=0)[0]
        try:
            return ray.get(ref, timeout=0)
        except GetTimeoutError:
            return False

    counter = Counter.remote()
    for ref in (echo.remote(True), counter.add.remote()):
        while not is_ready(ref):
            pass


def test_wait_splits_ready_from_pending_in_input_order(gate):
    refs = [gated.remote(gate), echo.remote(), gated.remote(gate), ray.put(1)]
    assert ray.wait(refs, num_returns=2, timeout=PATIENCE) == (refs[1::2], refs[::2])


def test_wait_returns_no_more_than_was_asked_for():
    refs = [ray.put(n) for n in range(5)]
    ready, rest = ray.wait(refs, num_returns=2)
    assert len(ready) == 2
    assert rest == [ref for ref in refs if ref not in ready]
    assert len(refs) == 5


def test_wait_returns_what_is_ready_when_time_runs_out(gate):
    late, done = gated.remote(gate), ray.put(1)
    assert ray.wait([late, done], num_returns=2, timeout=0.05) == ([done], [late])
    assert ray.wait([late], timeout=0) == ([], [late])


def test_wait_on_nothing_returns_nothing():
    assert ray.wait([]) == ([], [])


def test_wait_counts_a_failure_as_ready():
    ref = fail.remote(KeyError())
    assert ray.wait([ref], timeout=PATIENCE) == ([ref], [])


def test_wait_need_not_fetch():
    ref = call.remote(bytes, MIB)
    assert ray.wait([ref], timeout=PATIENCE, fetch_local=False) == ([ref], [])


def test_wait_follows_the_order_of_completion(tmp_path):
    gates = [Gate(tmp_path / str(n)) for n in range(3)]
    pending = [gated.remote(gate, n) for n, gate in enumerate(gates)]
    for n in (2, 0, 1):
        gates[n].open()
        ready, pending = ray.wait(pending, timeout=PATIENCE)
        assert get(ready) == [n]


def test_wait_loop_yields_each_reference_once():
    pending, seen = [echo.remote(n) for n in range(500)], []
    while pending:
        ready, pending = ray.wait(pending)
        seen += get(ready)
    assert sorted(seen) == list(range(500))


def test_borrower_can_wait_for_unfinished_references(gate):
    @ray.remote
    def watch(refs):
        before = len(ray.wait(refs, num_returns=2, timeout=0.5)[0])
        gate.open()
        return before, len(ray.wait(refs, num_returns=2)[0])

    assert get(watch.remote([gated.remote(gate), ray.put(1)])) == (1, 2)


def test_one_threads_timeout_disturbs_no_other_waiter(gate):
    ref = gated.remote(gate, "late")
    with ThreadPoolExecutor(4) as pool:
        patient = [pool.submit(get, ref) for _ in range(3)] + [pool.submit(wait_all, [ref])]
        for _ in range(5):
            with pytest.raises(GetTimeoutError):
                ray.get(ref, timeout=0.01)
        gate.open()
        assert [each.result() for each in patient] == ["late"] * 3 + [None]


def test_blocked_thread_does_not_hold_up_the_others(gate):
    blocked = threading.Thread(target=get, args=(gated.remote(gate),))
    blocked.start()
    gate.wait_for_arrivals()
    counter = Counter.remote()
    for n in range(1, 50):
        assert get([echo.remote(n), counter.add.remote()]) == [n, n]
    gate.open()
    blocked.join()


@pytest.mark.parametrize("size", [1, MIB])
def test_reference_survives_plain_pickling(size):
    ref = ray.put(bytes(size))
    copy = pickle.loads(pickle.dumps(ref))
    assert copy == ref
    assert get(copy) == bytes(size)


@pytest.mark.parametrize("size", [1, MIB])
def test_reference_pickled_by_the_user_keeps_its_value(size):
    frozen = ray.cloudpickle.dumps(ray.put(bytes(size)))
    assert get(call.remote(lambda: len(ray.get(pickle.loads(frozen))))) == size


def test_object_can_hold_thousands_of_references():
    box = ray.put([ray.put(n) for n in range(5000)])
    assert get(call.remote(lambda refs: sum(ray.get(refs)), box)) == sum(range(5000))
