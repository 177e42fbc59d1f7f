"""Plain actors: state, call order, handles and the shapes a class can have."""

import abc
import dataclasses
import multiprocessing
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

import pytest
from samples import Counter, Holder, call, echo, fail, gated
from support import MIB, Gate, get, stays_pending, wait_all

import skate as ray
from skate.exceptions import PendingCallsLimitExceeded

pytestmark = pytest.mark.usefixtures("runtime")


@ray.remote
class Log:
    def __init__(self):
        self.entries = []

    def append(self, entry, _padding=None):
        self.entries.append(entry)

    def read(self):
        return self.entries


def test_each_actor_has_its_own_state_and_process():
    first, second = Counter.remote(), Counter.remote(start=10)
    assert isinstance(first, ray.actor.ActorHandle)
    assert get([first.add.remote(), second.add.remote(), first.add.remote(2)]) == [1, 11, 3]
    pids = get([first.pid.remote(), second.pid.remote(), call.remote(os.getpid)])
    assert len({*pids, os.getpid()}) == 4


def test_constructor_waits_for_its_reference_arguments(gate):
    counter = Counter.remote(gated.remote(gate, 5))
    ref = counter.add.remote(ray.put(2))
    assert stays_pending(ref)
    gate.open()
    assert get(ref) == 7


def test_arguments_are_captured_at_the_call():
    items = [1]
    holder = Holder.remote(items)
    log = Log.remote()
    log.append.remote(items)
    items.append("too late")
    assert get([holder.apply.remote(list), log.read.remote()]) == [[1], [[1]]]


def test_result_is_captured_when_the_call_returns():
    log = Log.remote()
    before = log.read.remote()
    get(log.append.remote(1))
    assert get(before) == []


def test_one_callers_calls_run_in_order():
    counter = Counter.remote()
    assert get([counter.add.remote() for _ in range(5000)]) == list(range(1, 5001))


def test_order_holds_when_an_argument_is_late(gate):
    log = Log.remote()
    log.append.remote(gated.remote(gate, "first"))
    second = log.append.remote("second")
    assert stays_pending(second)
    gate.open()
    assert get(log.read.remote()) == ["first", "second"]


def test_order_holds_across_argument_sizes():
    log = Log.remote()
    for n in range(60):
        log.append.remote(n, bytes([0, 90_000, MIB][n % 3]))
    assert get(log.read.remote()) == list(range(60))


def test_order_holds_across_copies_of_a_handle():
    log = Log.remote()
    handles = [log, get(echo.remote(log))]
    for n in range(100):
        handles[n % 2].append.remote(n)
    assert get(log.read.remote()) == list(range(100))


def test_each_of_many_callers_keeps_its_own_order():
    log = Log.remote()

    def write(writer):
        ray.get([log.append.remote((writer, n)) for n in range(200)])

    tasks = [call.remote(write, writer) for writer in range(3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write, range(3, 6)))
    get(tasks)
    entries = get(log.read.remote())
    for writer in range(6):
        assert [n for who, n in entries if who == writer] == list(range(200))


def test_late_argument_holds_up_no_other_caller(gate):
    counter = Counter.remote()
    late = counter.add.remote(gated.remote(gate, 10))
    assert get(call.remote(lambda: ray.get(counter.add.remote()))) == 1
    gate.open()
    assert get(late) == 11


def test_failed_argument_fails_only_its_own_call():
    counter = Counter.remote()
    bad, good = counter.add.remote(fail.remote(KeyError())), counter.add.remote()
    assert get(good) == 1
    with pytest.raises(KeyError):
        get(bad)


def test_call_can_take_the_result_of_an_earlier_call():
    counter = Counter.remote()
    ref = counter.add.remote()
    for _ in range(10):
        ref = counter.add.remote(ref)
    assert get(ref) == 2**10


def test_calls_start_although_nobody_waits_for_them(gate):
    counter = Counter.remote()
    get(counter.add.remote())
    for _ in range(50):
        counter.call.remote(gate.arrive)
    gate.wait_for_arrivals(50)


def test_finished_results_are_not_held_back_behind_a_slow_call(gate, tmp_path):
    counter = Counter.remote()
    start = Gate(tmp_path / "start")
    counter.gated.remote(start)
    quick = [counter.add.remote() for _ in range(20)]
    slow = counter.gated.remote(gate)
    start.open()
    assert get(quick) == list(range(1, 21))
    assert stays_pending(slow)


def test_submitting_to_a_busy_actor_never_blocks(gate):
    counter = Counter.remote()
    counter.gated.remote(gate)
    gate.wait_for_arrivals()
    refs = [counter.call.remote(len, bytes(50_000)) for _ in range(400)]
    gate.open()
    assert get(refs) == [50_000] * 400


def test_actor_goes_on_while_its_caller_reads_no_results(gate):
    counter = Counter.remote()
    refs = [counter.call.remote(bytes, 50_000) for _ in range(400)]
    counter.call.remote(gate.arrive)
    gate.wait_for_arrivals()
    assert set(get(refs)) == {bytes(50_000)}


def test_handle_works_from_arguments_results_objects_and_pickles():
    counter = Counter.remote()
    copies = [get(echo.remote(counter)), get(ray.put(counter)), pickle.loads(pickle.dumps(counter))]
    assert [get(copy.add.remote()) for copy in copies] == [1, 2, 3]
    for copy in copies:
        assert copy == counter
        assert hash(copy) == hash(counter)
        assert copy._actor_id == counter._actor_id
    assert counter != Counter.remote()


def test_handle_shows_its_class_and_id():
    counter = Counter.remote()
    assert "Counter" in repr(counter)
    assert counter._actor_id.hex() in repr(counter)


def test_bound_method_can_be_passed_to_a_task():
    counter = Counter.remote()
    assert get(call.remote(lambda method: ray.get(method.remote(3)), counter.add)) == 3


def test_actor_can_create_and_call_actors_and_tasks():
    @ray.remote
    class Supervisor:
        def __init__(self):
            self.child = Counter.remote(ray.get(echo.remote(40)))

        def step(self):
            return ray.get(self.child.add.remote(echo.remote(2)))

    assert get(Supervisor.remote().step.remote()) == 42


def test_actor_can_queue_a_call_to_itself():
    counter = Counter.remote()
    inner = get(counter.call.remote(lambda: ray.get_runtime_context().current_actor.add.remote(7)))
    assert get(inner) == 7


def test_every_kind_of_method_is_callable():
    class Base:
        def inherited(self):
            return "inherited"

        def overridden(self):
            return "base"

    @ray.remote
    class Shapes(Base):
        label = "class"

        def __call__(self, suffix):
            return f"call{suffix}"

        def _private(self):
            return "private"

        def overridden(self):
            return "over " + super().overridden()

        @staticmethod
        def static(value):
            return value

        @classmethod
        def from_class(cls):
            return cls.label

        @property
        def never_read(self):
            raise AssertionError("a property is not a method")

    shapes = Shapes.remote()
    assert get(shapes.inherited.remote()) == "inherited"
    assert get(shapes.overridden.remote()) == "over base"
    assert get(shapes._private.remote()) == "private"
    assert get(shapes.static.remote("static")) == "static"
    assert get(shapes.from_class.remote()) == "class"
    assert get(shapes.__call__.remote("ed")) == "called"


def test_dataclasses_generics_and_abstract_bases_can_be_actors():
    T = TypeVar("T")

    class Readable(abc.ABC):
        @abc.abstractmethod
        def read(self): ...

    @ray.remote
    @dataclasses.dataclass
    class Cell(Readable, Generic[T]):
        value: T

        def read(self):
            return self.value

    assert get(Cell.remote(value=3).read.remote()) == 3


def test_class_attributes_and_static_methods_are_reachable_on_the_actor_class():
    @ray.remote
    class Limits:
        MAXIMUM = 9

        @staticmethod
        def clamp(n):
            return min(n, Limits.MAXIMUM)

    assert Limits.clamp(20) == 9
    assert get(Limits.remote().clamp.remote(20)) == 9


def test_method_can_return_several_values():
    @ray.remote
    class Splitter:
        @ray.method(num_returns=2)
        def split(self, text):
            return tuple(text)

    splitter = Splitter.remote()
    assert get(splitter.split.remote("ab")) == ["a", "b"]
    assert get(splitter.split.options(num_returns=3).remote("abc")) == ["a", "b", "c"]
    assert splitter.split.options(num_returns=0).remote("") is None
    assert get(call.remote(lambda: ray.get(splitter.split.remote("cd")))) == ["c", "d"]


def test_ready_resolves_when_the_constructor_has_finished(gate):
    @ray.remote
    class Slow:
        def __init__(self):
            gate.pass_through()

    ready = Slow.remote().__ray_ready__.remote()
    gate.wait_for_arrivals()
    assert stays_pending(ready)
    gate.open()
    assert get(ready) is True


def test_any_function_can_be_applied_to_the_instance():
    counter = Counter.remote(4)
    assert get(counter.__ray_call__.remote(lambda self, by: self.value * by, by=3)) == 12


def test_constructor_and_methods_run_on_the_main_thread():
    @ray.remote
    class Affine:
        def __init__(self):
            self.thread = threading.current_thread()

        def check(self):
            return self.thread is threading.current_thread() is threading.main_thread()

    assert get(Affine.remote().check.remote())


def test_pending_calls_can_be_limited(gate):
    counter = Counter.options(max_pending_calls=2).remote()
    refs = [counter.gated.remote(gate), counter.add.remote()]
    with pytest.raises(PendingCallsLimitExceeded):
        counter.add.remote()
    gate.open()
    wait_all(refs)
    assert get(counter.add.remote()) == 2


def test_actor_can_use_forking_process_pools():
    def pooled():
        with multiprocessing.get_context("fork").Pool(2) as pool:
            return pool.map(str, range(3))

    counter = Counter.remote()
    for _ in range(5):
        assert get(counter.call.remote(pooled)) == ["0", "1", "2"]
