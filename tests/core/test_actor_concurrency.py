"""Threaded actors, async actors and concurrency groups."""

import asyncio
import os
import threading

import pytest
from samples import Counter, call, echo, fail, gated
from support import MIB, PATIENCE, get, stays_pending

import skate as ray

pytestmark = pytest.mark.usefixtures("runtime")


@ray.remote
class Latch:
    def __init__(self):
        self.loop = asyncio.get_event_loop()
        self.released = asyncio.Event()

    async def wait(self, gate=None):
        if gate:
            gate.arrive()
        await self.released.wait()
        return os.getpid()

    async def wait_for_gate(self, gate):
        gate.arrive()
        while not gate.is_open():
            await asyncio.sleep(0.005)

    async def release(self):
        self.released.set()

    async def resolve(self, refs):
        return await asyncio.gather(*refs)

    async def call(self, function, *args):
        return function(*args)

    def runs_on_the_loop(self):
        return asyncio.get_running_loop() is self.loop


def assert_runs_at_once(limit, refs, gate):
    gate.wait_for_arrivals(limit)
    assert stays_pending(*refs)
    assert len(gate.arrivals()) == limit
    gate.open()
    get(refs)


def test_plain_actor_runs_one_call_at_a_time_whoever_calls(gate):
    counter = Counter.remote()
    from_task = call.remote(lambda: ray.get(counter.gated.remote(gate)))
    assert_runs_at_once(1, [counter.gated.remote(gate), from_task], gate)


def test_threaded_actor_runs_up_to_max_concurrency_calls(gate):
    counter = Counter.options(max_concurrency=3).remote()
    assert_runs_at_once(3, [counter.gated.remote(gate) for _ in range(6)], gate)


def test_async_actor_runs_up_to_max_concurrency_calls(gate):
    latch = Latch.options(max_concurrency=3).remote()
    assert_runs_at_once(3, [latch.wait_for_gate.remote(gate) for _ in range(6)], gate)


def test_async_actor_runs_hundreds_of_calls_at_once_by_default():
    latch = Latch.remote()
    waiting = [latch.wait.remote() for _ in range(900)]
    get(latch.release.remote())
    assert len(set(get(waiting))) == 1


def test_quick_call_overtakes_a_slow_one_in_a_threaded_actor(gate):
    counter = Counter.options(max_concurrency=2).remote()
    slow = counter.gated.remote(gate)
    assert max(get([counter.add.remote() for _ in range(20)])) == 20
    gate.open()
    get(slow)


@pytest.mark.parametrize("actor_class", [Counter, Latch], ids=["threaded", "async"])
def test_late_argument_holds_up_no_call_to_a_concurrent_actor(gate, actor_class):
    actor = actor_class.options(max_concurrency=2).remote()
    late = actor.call.remote(str, gated.remote(gate, 1))
    assert get(actor.call.remote(str, 2)) == "2"
    gate.open()
    assert get(late) == "1"


def test_plain_actor_can_opt_out_of_call_order(gate):
    counter = Counter.options(allow_out_of_order_execution=True).remote()
    late = counter.add.remote(gated.remote(gate, 10))
    assert get(counter.add.remote()) == 1
    gate.open()
    assert get(late) == 11


@pytest.mark.parametrize("actor_class", [Counter, Latch], ids=["threaded", "async"])
def test_concurrent_actor_cannot_promise_call_order(actor_class):
    with pytest.raises(ValueError, match="allow_out_of_order_execution"):
        actor_class.options(max_concurrency=2, allow_out_of_order_execution=False).remote()


@pytest.mark.parametrize("actor_class", [Counter, Latch], ids=["threaded", "async"])
def test_concurrent_calls_each_get_their_own_result_or_error(actor_class):
    actor = actor_class.options(max_concurrency=8).remote()
    sizes = [n if n % 50 else MIB + n for n in range(500)]
    refs = [actor.call.remote(bytes, size) for size in sizes]
    with pytest.raises(ValueError, match="negative"):
        get(actor.call.remote(bytes, -1))
    assert list(map(len, get(refs))) == sizes


def test_threads_of_an_actor_can_block_in_get_together():
    counter = Counter.options(max_concurrency=4).remote()
    refs = [counter.call.remote(lambda n: ray.get(echo.remote(n)), n) for n in range(100)]
    assert get(refs) == list(range(100))


def test_threaded_actor_can_wait_for_a_call_to_itself():
    counter = Counter.options(max_concurrency=2).remote()
    assert get(counter.call.remote(lambda: ray.get(counter.add.remote(3)))) == 3


def test_constructor_and_plain_methods_of_an_async_actor_share_its_loop():
    assert get(Latch.remote().runs_on_the_loop.remote())


def test_async_actor_awaits_references_without_blocking_its_loop(gate):
    latch = Latch.remote()
    resolved = latch.resolve.remote([gated.remote(gate, 1), ray.put(2), latch.call.remote(int, 3)])
    gate.wait_for_arrivals()
    assert get(latch.call.remote(str, "alive")) == "alive"
    gate.open()
    assert get(resolved) == [1, 2, 3]


def test_awaited_error_passes_through_an_async_actor():
    with pytest.raises(KeyError):
        get(Latch.remote().resolve.remote([fail.remote(KeyError())]))


def test_async_actor_starts_one_callers_calls_in_order():
    @ray.remote
    class Tickets:
        issued = 0

        async def take(self):
            self.issued += 1
            return self.issued

    tickets = Tickets.remote()
    get(tickets.take.remote())
    assert get([tickets.take.remote() for _ in range(20)]) == list(range(2, 22))


def test_background_task_from_the_constructor_runs_between_calls(gate):
    @ray.remote
    class Ticker:
        def __init__(self):
            self.task = asyncio.get_running_loop().create_task(self.tick())

        async def tick(self):
            for _ in range(3):
                await asyncio.sleep(0.01)
                gate.arrive()

    ticker = Ticker.remote()
    gate.wait_for_arrivals(3)
    get(ticker.__ray_ready__.remote())


@ray.remote(concurrency_groups={"io": 2, "admin": 1})
class Grouped:
    @ray.method(concurrency_group="io")
    def fetch(self, gate):
        gate.pass_through()

    def compute(self, gate):
        gate.pass_through()

    def thread(self):
        return threading.get_ident()


@ray.remote(concurrency_groups={"io": 2, "admin": 1}, max_concurrency=1)
class AsyncGrouped:
    @ray.method(concurrency_group="io")
    async def fetch(self, gate):
        gate.arrive()
        while not gate.is_open():
            await asyncio.sleep(0.005)

    async def compute(self, gate):
        gate.pass_through()  # Blocks the default group's loop.

    async def thread(self):
        return threading.get_ident()


@pytest.mark.parametrize("actor_class", [Grouped, AsyncGrouped], ids=["threaded", "async"])
def test_concurrency_group_has_its_own_limit(gate, actor_class):
    actor = actor_class.remote()
    refs = [actor.fetch.remote(gate) for _ in range(4)]
    get(actor.thread.remote())
    assert_runs_at_once(2, refs, gate)


@pytest.mark.parametrize("actor_class", [Grouped, AsyncGrouped], ids=["threaded", "async"])
def test_call_can_choose_a_group_that_is_not_blocked(gate, actor_class):
    actor = actor_class.remote()
    actor.compute.remote(gate)
    gate.wait_for_arrivals()
    in_default = actor.thread.remote()
    in_admin = get(actor.thread.options(concurrency_group="admin").remote())
    assert stays_pending(in_default)
    gate.open()
    assert get(in_default) != in_admin


def test_unknown_concurrency_group_is_named():
    actor = Grouped.remote()
    with pytest.raises(Exception, match="gpu_lane"):
        ray.get(actor.thread.options(concurrency_group="gpu_lane").remote(), timeout=PATIENCE)
