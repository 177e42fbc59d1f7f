"""Calling remote functions: arguments, results, dependencies and nesting."""

import functools
import inspect
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from samples import call, echo, gated
from support import MIB, Journal, get, stays_pending, wait_until

import skate as ray

pytestmark = pytest.mark.usefixtures("runtime")


@ray.remote
def add(left, right):
    return left + right


def test_task_runs_in_another_process():
    ref = call.remote(os.getpid)
    assert isinstance(ref, ray.ObjectRef)
    assert get(ref) != os.getpid()


def test_every_kind_of_parameter_is_bound():
    @ray.remote
    def describe(a, /, b, c=3, *rest, d, e=5, **others):
        return a, b, c, rest, d, e, others

    assert get(describe.remote(1, b=2, d=4)) == (1, 2, 3, (), 4, 5, {})
    assert get(describe.remote(1, 2, 0, 7, d=4, z=9)) == (1, 2, 0, (7,), 4, 5, {"z": 9})


def test_keywords_named_like_options_reach_the_function():
    @ray.remote
    def keywords(**given):
        return given

    given = {"name": 1, "num_cpus": 2, "args": 3, "kwargs": 4, "function": 5}
    assert get(keywords.remote(**given)) == given


def test_lambdas_closures_and_wrapped_functions_can_be_remote():
    offset = 10

    def negated(function):
        @functools.wraps(function)
        def wrapper(*args):
            return -function(*args)

        return wrapper

    @ray.remote
    @negated
    def shift(n):
        return n + offset

    assert get([ray.remote(lambda n: n * offset).remote(2), shift.remote(1)]) == [20, -11]


def test_functions_of_the_same_name_stay_distinct():
    def make(n):
        return ray.remote(lambda: n)

    assert get([make(n).remote() for n in range(20)]) == list(range(20))


def test_remote_function_keeps_its_name_docstring_and_signature():
    @ray.remote
    def scale(value: float, factor: int = 2):
        """Multiply."""

    assert scale.remote.__doc__ == "Multiply."
    assert scale.remote.__name__ == "scale"
    assert list(inspect.signature(scale.remote).parameters) == ["value", "factor"]


def test_options_leave_the_original_function_unchanged():
    pair = echo.options(num_returns=2)
    assert get(pair.remote((1, 2))) == [1, 2]
    assert get(pair.remote((3, 4))) == [3, 4]
    assert get(echo.remote((1, 2))) == (1, 2)


def test_options_add_to_those_of_the_decorator():
    @ray.remote(num_returns=2)
    def pair():
        return 1, 2

    assert get(pair.options(name="renamed").remote()) == [1, 2]
    assert get(pair.options(num_returns=1).remote()) == (1, 2)


def test_top_level_references_arrive_as_values():
    assert get(add.remote(ray.put(1), right=echo.remote(2))) == 3


def test_one_reference_can_fill_several_arguments():
    ref = echo.remote(4)
    assert get(add.remote(ref, ref)) == 8


def test_nested_references_arrive_as_references():
    @ray.remote
    def unwrap(box):
        return isinstance(box["refs"][0], ray.ObjectRef), ray.get(box["refs"])

    assert get(unwrap.remote({"refs": [ray.put(1), echo.remote(2)]})) == (True, [1, 2])


def test_nested_reference_does_not_delay_the_task(gate):
    assert get(call.remote(len, [gated.remote(gate)])) == 1


def test_returned_reference_is_not_resolved():
    inner = get(call.remote(lambda: echo.remote("deep")))
    assert isinstance(inner, ray.ObjectRef)
    assert get(inner) == "deep"


def test_reference_in_a_closure_can_be_read():
    ref = ray.put("captured")
    assert get(ray.remote(lambda: ray.get(ref)).remote()) == "captured"


def test_task_starts_only_when_its_arguments_are_ready(gate):
    total = add.remote(gated.remote(gate, 1), 2)
    assert stays_pending(total)
    gate.open()
    assert get(total) == 3


def test_tasks_that_wait_for_an_argument_hold_no_cpu(gate):
    late = gated.remote(gate, 1)
    waiting = [add.remote(late, n) for n in range(20)]
    assert get(echo.remote("through")) == "through"
    gate.open()
    assert get(waiting) == list(range(1, 21))


def test_borrower_can_pass_an_unfinished_reference_as_an_argument(gate):
    total = get(call.remote(lambda refs: add.remote(refs[0], 1), [gated.remote(gate, 1)]))
    gate.open()
    assert get(total) == 2


def test_long_chain_resolves_without_recursion(gate):
    ref = gated.remote(gate, 0)
    for _ in range(2000):
        ref = add.remote(ref, 1)
    gate.open()
    assert get(ref) == 2000


def test_task_can_depend_on_thousands_of_results():
    parts = [echo.remote(n) for n in range(3000)]
    assert get(call.remote(lambda *values: sum(values), *parts)) == sum(range(3000))


def test_many_results_each_reach_their_own_reference():
    assert get([echo.remote(n) for n in range(10_000)]) == list(range(10_000))


@pytest.mark.parametrize("size", [0, 65_536, 102_399, 102_401, 212_992, 300_000, 5 * MIB])
def test_arguments_and_results_of_any_size_arrive_whole(size):
    blob = os.urandom(size)
    assert get(echo.remote(blob)) == blob


def test_many_small_arguments_may_add_up_to_a_large_call():
    blobs = [os.urandom(90_000) for _ in range(30)]
    collect = ray.remote(lambda *parts: list(parts))
    assert get(collect.remote(*blobs)) == blobs
    assert get(collect.remote(*map(ray.put, blobs))) == blobs


def test_function_with_a_large_closure_runs():
    table = os.urandom(3 * MIB)
    assert get(ray.remote(lambda: table[-8:]).remote()) == table[-8:]


def test_arguments_are_captured_at_the_call(gate):
    items = [1]
    ref = add.remote(items, gated.remote(gate, [2]))
    items.append("too late")
    gate.open()
    assert get(ref) == [1, 2]


def test_task_that_changes_its_argument_does_not_change_the_object():
    @ray.remote
    def grow(items):
        items.append(0)
        return len(items)

    ref = ray.put([])
    assert get([grow.remote(ref) for _ in range(20)]) == [1] * 20


def test_multiple_returns_give_one_reference_each():
    small, large, empty = echo.options(num_returns=3).remote([1, bytes(MIB), None])
    assert get([small, large, empty]) == [1, bytes(MIB), None]


def test_one_of_multiple_returns_survives_dropping_the_others():
    last = echo.options(num_returns=3).remote("abc")[2]
    assert get(last) == "c"


@pytest.mark.parametrize("result", [(1,), (1, 2, 3)])
def test_wrong_number_of_results_fails_every_reference(result):
    for ref in echo.options(num_returns=2).remote(result):
        with pytest.raises(ValueError):
            get(ref)


def test_zero_returns_gives_none_and_still_runs(gate):
    assert call.options(num_returns=0).remote(gate.arrive) is None
    gate.wait_for_arrivals()


def test_tasks_run_although_nobody_keeps_or_awaits_them(tmp_path):
    journal = Journal(tmp_path / "runs")
    for n in range(500):
        call.remote(journal.write, n)
    wait_until(lambda: len(journal.read()) >= 500, "all have run")
    assert sorted(map(int, journal.read())) == list(range(500))


def test_task_can_call_itself():
    @ray.remote
    def factorial(n):
        return n * ray.get(factorial.remote(n - 1)) if n else 1

    assert get(factorial.remote(6)) == 720


def test_remote_function_can_be_an_argument_or_a_result():
    assert get(call.remote(lambda task: ray.get(task.remote(1, 2)), add)) == 3
    made_remotely = get(call.remote(lambda: ray.remote(lambda n: -n)))
    assert get(made_remotely.remote(5)) == -5


def test_threads_of_the_driver_can_submit_and_get_at_once():
    def work(base):
        return [get(add.remote(base, n)) for n in range(100)]

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(work, range(0, 800, 100)))
    assert [n for part in results for n in part] == list(range(800))


def test_threads_of_a_task_can_submit_and_get_at_once():
    @ray.remote
    def fan_out():
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda n: ray.get(echo.remote(n)), range(40)))

    assert get(fan_out.remote()) == list(range(40))


def test_task_runs_on_the_main_thread_of_its_worker():
    assert get(call.remote(lambda: threading.current_thread() is threading.main_thread()))
