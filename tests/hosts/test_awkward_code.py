"""Legal but unusual things for a task or an actor to do, of the kinds that trip up runtimes."""

import abc
import asyncio
import contextlib
import contextvars
import dataclasses
import gc
import io
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.error

import pytest
from support import MIB, PATIENCE, available, get, is_running, wait_for_exit, wait_until

import skate as ray
from skate.exceptions import RayActorError, RayError, RayTaskError, TaskCancelledError

pytestmark = pytest.mark.usefixtures("runtime")


@ray.remote
def call(function, *args):
    return function(*args)


@ray.remote
class Plain:
    def __init__(self, unused=None):
        pass

    def call(self, function, *args):
        return function(*args)


@ray.remote
class Async:
    async def call(self, function, *args):
        result = function(*args)
        return await result if asyncio.iscoroutine(result) else result

    async def stream(self, gate, runs):
        try:
            yield 1
            gate.arrive()
            await asyncio.Event().wait()
        finally:
            runs.write()


def new_actor(kind):
    threads = {"max_concurrency": 2} if kind == "threaded" else {}
    return (Async if kind == "async" else Plain).options(**threads).remote()


every_actor = pytest.mark.parametrize("kind", ["plain", "threaded", "async"])


def throw(make):
    raise make()


def wait_for_empty_store():
    def stored():
        return ray.cluster_resources()["object_store_memory"] - available("object_store_memory")

    wait_until(lambda: stored() < MIB, "the store is empty", timeout=5)


@pytest.fixture
def without_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


# Exceptions and pickling


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


class Empty(Exception):
    code = 7

    def __len__(self):
        return 0


class OwnNew(Exception):
    def __new__(cls, *, code):
        return super().__new__(cls)

    def __init__(self, *, code):
        self.code = code


class Forwarding(Exception):
    def __init__(self, fields):
        self.fields = fields

    def __getattr__(self, name):
        return self.fields[name]


class ReadOnly(Exception, metaclass=abc.ABCMeta):
    args = cause = pid = code = property(lambda self: 7)


class WrongReduce(Exception):
    def __init__(self, message, code):
        super().__init__(message)
        self.code = code

    def __reduce__(self):
        return WrongReduce, self.args


class Cyclic(Exception):
    def __init__(self, code):
        self.code, self.attempts = code, [self]


class NotAnException(BaseException):
    code = 7


@pytest.mark.parametrize(
    ("cls", "make"),
    [
        (Frozen, lambda: Frozen(7)),
        (Empty, Empty),
        (OwnNew, lambda: OwnNew(code=7)),
        (Forwarding, lambda: Forwarding({"code": 7})),
        (ReadOnly, ReadOnly),
        (WrongReduce, lambda: WrongReduce("no", 7)),
        (Cyclic, lambda: Cyclic(7)),
        (NotAnException, NotAnException),
        (urllib.error.HTTPError, lambda: urllib.error.HTTPError("", 7, "", {}, open(__file__))),  # noqa: SIM115
    ],
)
def test_error_of_an_odd_class_arrives_as_itself_also_through_a_task(cls, make):
    for ref in call.remote(throw, make), call.remote(lambda: get(call.remote(throw, make))):
        try:
            get(ref)
        except cls as error:
            assert error.code == 7
            assert "in throw" in str(error)
        else:
            pytest.fail("nothing was raised")


def test_future_raises_an_error_that_is_false():
    with pytest.raises(Empty):
        call.remote(throw, Empty).future().result(PATIENCE)


def test_error_with_its_own_pickling_keeps_its_fields_and_notes():
    def parse():
        try:
            json.loads("[1,")
        except ValueError as error:
            error.add_note("in settings.json")
            raise

    with pytest.raises(json.JSONDecodeError, match=r"in settings\.json") as caught:
        get(call.remote(parse))
    assert caught.value.pos == 3


@pytest.mark.parametrize("cls", [KeyboardInterrupt, GeneratorExit, asyncio.CancelledError])
@every_actor
def test_error_that_usually_stops_a_program_fails_only_its_call(kind, cls):
    actor = new_actor(kind)
    with pytest.raises(RayTaskError, match=cls.__name__):
        get(actor.call.remote(throw, cls))
    assert get(actor.call.remote(abs, -1)) == 1


def test_result_too_deep_to_pickle_is_an_error():
    def nest():
        value = []
        for _ in range(100_000):
            value = [value]
        return value

    with pytest.raises(RayTaskError, match="ecursion"):
        get(call.remote(nest))


class Indirect:
    def __init__(self, value):
        self.value = value

    def __reduce__(self):
        return lambda refs: Indirect(ray.get(refs[0])), ([call.remote(abs, self.value)],)


def test_value_can_use_the_runtime_while_it_is_pickled_and_unpickled():
    assert get(call.remote(lambda held: Indirect(held.value - 5), Indirect(-2))).value == 3


# Cancellation and generators


def test_cancel_interrupts_a_wait_for_a_subprocess_which_ends_too(gate, runs):
    ref = call.remote(subprocess.run, ["sh", "-c", f"echo $$ >> {runs.path}; exec sleep 600"])
    [pid] = runs.wait_for(1)
    ray.cancel(ref)
    with pytest.raises(TaskCancelledError):
        get(ref)
    wait_for_exit(int(pid))


def test_cancel_reaches_a_task_that_has_reset_every_signal(gate):
    def reset_signals():
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2:
            signal.signal(number, signal.SIG_IGN)
        gate.pass_through()

    ref = ray.remote(max_calls=1)(reset_signals).remote()
    gate.wait_for_arrivals()
    ray.cancel(ref)
    with pytest.raises(TaskCancelledError):
        get(ref)


def test_cancel_that_lands_in_a_finalizer_is_not_lost(gate):
    class Slow:
        def __del__(self):
            gate.pass_through()

    ref = call.remote(lambda: Slow() and time.sleep(600))
    gate.wait_for_arrivals()
    ray.cancel(ref)
    with pytest.raises(TaskCancelledError):
        get(ref)


def test_cancel_of_a_dropped_reference_wakes_its_borrower():
    for _ in range(10):
        sleeper = call.remote(time.sleep, 600)
        borrower = call.remote(lambda refs: ray.get(refs[0]), [sleeper])
        ray.cancel(sleeper)
        del sleeper
        with pytest.raises(TaskCancelledError):
            get(borrower)


def test_cancel_straight_after_an_async_call_is_never_lost():
    actor = new_actor("async")
    for _ in range(200):  # The first of these meet the actor as it starts.
        ray.cancel(ref := actor.call.remote(asyncio.sleep, 600))
        with pytest.raises(TaskCancelledError):
            get(ref)


def test_cancelled_async_generator_cleans_up(gate, runs):
    actor = new_actor("async")
    stream = actor.stream.remote(gate, runs)
    assert get(next(stream)) == 1
    gate.wait_for_arrivals()
    ray.cancel(stream)
    with pytest.raises(TaskCancelledError):
        get(next(stream))
    runs.wait_for(1)


def test_generator_whose_item_cannot_be_pickled_fails_and_cleans_up(runs):
    @ray.remote
    def produce():
        try:
            yield from (1, threading.Lock(), 3)
        finally:
            runs.write()

    good, bad = produce.remote()
    assert get(good) == 1
    with pytest.raises(TypeError, match="lock"):
        get(bad)
    runs.wait_for(1)


def test_retried_generator_may_yield_fewer_items_than_before(runs):
    @ray.remote
    def shrink():
        if runs.write() == 1:
            yield from range(3)
            os._exit(1)
        yield 0

    assert get(list(shrink.remote())) in ([0], [0, 1], [0, 1, 2])


# Actors' ends


@every_actor
def test_sys_exit_ends_an_actor(kind):
    with pytest.raises(RayActorError):
        get(new_actor(kind).call.remote(sys.exit, 0))


@every_actor
def test_exit_actor_works_from_a_thread_and_although_it_is_caught(kind):
    def leave():
        with contextlib.suppress(BaseException):
            ray.actor.exit_actor()

    actor = new_actor(kind)
    pid = get(actor.call.remote(os.getpid))
    actor.call.remote(lambda: threading.Thread(target=leave).start())
    wait_for_exit(pid)


@every_actor
def test_endless_thread_and_own_handle_do_not_keep_an_actor(kind, without_collector):
    def linger(own_handle):
        threading.Thread(target=time.sleep, args=(600,), daemon=False).start()
        ray.get_runtime_context().current_actor  # noqa: B018
        return os.getpid()

    actor = new_actor(kind)
    pid = get(actor.call.options(name="linger").remote(linger, actor))
    del actor
    wait_for_exit(pid)


def test_actor_that_ends_does_not_wait_for_its_child_process():
    def start_child():
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
        child.start()
        return child.pid

    pid = get(Plain.remote().call.remote(start_child))
    wait_until(lambda: not is_running(pid), "the child ends", timeout=PATIENCE / 2)


def test_actor_may_have_a_repr_that_fails():
    actor = ray.remote(type("Shy", (), {"__repr__": lambda self: self.name})).remote()
    assert get(actor.__ray_ready__.remote())


def test_actor_can_kill_itself():
    def kill_self():
        ray.kill(ray.get_runtime_context().current_actor)
        time.sleep(600)

    with pytest.raises(RayActorError):
        get(Plain.remote().call.remote(kill_self))


# Async actors


def test_calls_are_answered_when_an_async_actor_cancels_all_its_tasks(gate):
    def cancel_others():
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()

    actor = new_actor("async")
    actor.call.remote(gate.pass_through)
    gate.wait_for_arrivals()
    refs = [actor.call.remote(cancel_others), actor.call.remote(asyncio.sleep, 600)]
    gate.open()
    with pytest.raises(RayError, match="CancelledError"):
        get(refs[1])


def test_async_actor_survives_a_stop_of_its_loop_and_can_run_subprocesses():
    async def run_child():
        return await (await asyncio.create_subprocess_exec("sh", "-c", "exit 3")).wait()

    actor = new_actor("async")
    get(actor.call.remote(lambda: asyncio.get_running_loop().stop()))
    assert get(actor.call.remote(run_child)) == 3


REQUEST = contextvars.ContextVar("request", default=None)


def swap_request(value):
    before = REQUEST.get()
    REQUEST.set(value)
    return before


def test_context_of_an_async_call_does_not_reach_the_one_queued_behind_it():
    async def serve(n):
        await asyncio.sleep(0.001)
        return swap_request(n)

    actor = Async.options(max_concurrency=1).remote()
    assert get([actor.call.remote(serve, n) for n in range(20)]) == [None] * 20


# Reference counting


@every_actor
def test_failed_call_keeps_none_of_its_arguments(kind, without_collector):
    actor = new_actor(kind)
    get(actor.call.remote(gc.disable))
    with contextlib.suppress(ZeroDivisionError):
        get(actor.call.remote(lambda refs: 1 / 0, [ray.put(bytes(2 * MIB))]))
    wait_for_empty_store()


def test_constructor_argument_is_freed_while_the_actor_lives(without_collector):
    actor = Plain.remote([ray.put(bytes(2 * MIB))])
    get(actor.__ray_ready__.remote())
    wait_for_empty_store()


def test_error_that_was_caught_keeps_no_frame_of_its_reader(without_collector):
    def read(failed):
        _local = ray.put(bytes(2 * MIB))
        with contextlib.suppress(KeyError):
            get(failed)

    read(failed := call.remote(throw, KeyError))
    wait_for_empty_store()
    assert failed.done()


# Signals, subprocesses and the state of the process


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGPIPE])
def test_subprocess_of_a_task_can_be_signalled(number):
    def interrupt_child():
        child = subprocess.Popen(["sleep", "600"])
        child.send_signal(number)
        return child.wait(PATIENCE)

    assert get(call.remote(interrupt_child)) == -number


@every_actor
def test_forked_child_that_returns_from_a_call_does_not_answer_it(kind):
    def fork():
        return os.waitpid(pid, 0)[1] if (pid := os.fork()) else "the child's answer"

    assert get(new_actor(kind).call.remote(fork)) == 0


def test_task_has_no_children_but_its_own():
    with pytest.raises(ChildProcessError):
        get(Plain.remote().call.remote(os.wait))


@pytest.mark.parametrize(
    "meddle",
    [
        lambda: sys.stdout.close(),
        lambda: setattr(sys, "stdout", io.TextIOWrapper(sys.stdout.buffer)),
        lambda: socket.setdefaulttimeout(0.001),
        lambda: signal.signal(signal.SIGCHLD, signal.SIG_IGN),
        lambda: ray.shutdown(),
        lambda: ray.init(ignore_reinit_error=True),
    ],
)
def test_actor_goes_on_after_changing_the_state_of_its_process(meddle):
    actor = Plain.remote()
    get(actor.call.remote(lambda: meddle() and None))
    nested = actor.call.remote(lambda: print() or get(Plain.remote().call.remote(bytes, MIB)))
    assert get(nested) == bytes(MIB)
