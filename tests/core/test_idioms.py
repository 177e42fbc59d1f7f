"""Less common ways of writing tasks and actors that programs for Ray use."""

import asyncio
import ctypes
import functools
import os
import sys

import numpy as np
import pytest
from samples import Counter, Holder, call, fail, gated
from support import MIB, get, wait_for_exit

import skate as ray
from skate.exceptions import ActorDiedError, TaskCancelledError

pytestmark = pytest.mark.usefixtures("runtime")


def test_actor_lives_while_a_task_that_it_made_has_its_handle(gate):
    def hand_over(me):
        return [call.remote(lambda _, actor: get(actor.add.remote(5)), gated.remote(gate), me)]

    actor = Counter.remote()
    (ref,) = get(actor.call.remote(hand_over, actor))
    del actor
    gate.wait_for_arrivals()
    ray.available_resources()
    gate.open()
    assert get(ref) == 5


def test_child_with_its_parents_own_handle_does_not_keep_the_parent_alive():
    @ray.remote
    class Parent:
        def __init__(self):
            self.child = Holder.remote(ray.get_runtime_context().current_actor)

        def pids(self):
            return os.getpid(), get(self.child.pid.remote())

    for pid in get(Parent.remote().pids.remote()):
        wait_for_exit(pid)


def test_decorated_generator_method_streams():
    def traced(method):
        return functools.wraps(method)(lambda *args: method(*args))

    @ray.remote
    class Source:
        @traced
        def items(self):
            yield from (1, 2)

    assert get(list(Source.remote().items.remote())) == [1, 2]


def test_constructor_is_checked_against_init_and_not_new():
    @ray.remote
    class Single:
        def __new__(cls, *args):
            return super().__new__(cls)

        def __init__(self, value):
            self.value = value

    with pytest.raises(TypeError, match="value"):
        Single.remote()


def test_actor_that_exits_with_code_zero_is_not_restarted():
    actor = Counter.options(max_restarts=1).remote()
    for ref in (actor.call.remote(sys.exit, 0), actor.add.remote()):
        with pytest.raises(ActorDiedError, match=r"sys\.exit"):
            get(ref)


@pytest.mark.parametrize("interruption", [KeyboardInterrupt, asyncio.CancelledError])
def test_tasks_interruption_is_not_taken_for_the_callers_own(interruption):
    with pytest.raises(TaskCancelledError, match=interruption.__name__):
        get(fail.remote(interruption()))


def test_native_write_to_a_small_array_leaves_the_stored_value():
    ref = ray.put(np.zeros(8, np.uint8))
    array = get(ref)
    ctypes.memset(array.ctypes.data, 1, 8)
    assert array.all() and not get(ref).any()


def test_array_that_several_threads_copy_arrives_whole():
    for seed in range(2):  # The second goes to memory that has been used.
        array = np.random.default_rng(seed).integers(256, size=40 * MIB + 3, dtype=np.uint8)
        assert np.array_equal(get(ray.put(array)), array)
