"""References as awaitables and as futures, on any loop or thread."""

import asyncio
import concurrent.futures
import queue

import pytest
from samples import Counter, call, echo, fail, gated
from support import MIB, PATIENCE, get

import skate as ray
from skate.exceptions import ActorDiedError, TaskCancelledError

pytestmark = pytest.mark.usefixtures("runtime")


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE))


async def value_of(ref):
    return await ref


def test_await_gives_the_value_of_any_reference():
    counter = Counter.remote()
    refs = [ray.put("put"), echo.remote("task"), call.remote(bytes, MIB), counter.add.remote()]
    for _ in range(2):
        assert [run(value_of(ref)) for ref in refs] == ["put", "task", bytes(MIB), 1]


def test_await_raises_the_users_error():
    with pytest.raises(KeyError, match="colour"):
        run(value_of(fail.remote(KeyError("colour"))))


def test_await_of_a_stop_iteration_error_does_not_hang():
    with pytest.raises((RuntimeError, ray.exceptions.RayTaskError)):
        run(value_of(fail.remote(StopIteration())))


def test_await_gives_a_returned_exception_as_a_value():
    assert type(run(value_of(echo.remote(KeyError())))) is KeyError


def test_await_leaves_the_loop_running(gate):
    async def main():
        asyncio.get_running_loop().call_later(0.02, gate.open)
        return await gated.remote(gate, "late")

    assert run(main()) == "late"


def test_gather_keeps_order_and_can_collect_errors():
    async def main():
        refs = [echo.remote(n) for n in range(500)]
        return await asyncio.gather(*refs, fail.remote(KeyError()), return_exceptions=True)

    *values, error = run(main())
    assert values == list(range(500))
    assert isinstance(error, KeyError)


def test_asyncio_wait_takes_references_directly(gate):
    async def main():
        refs = [gated.remote(gate), echo.remote("quick")]
        done, pending = await asyncio.wait(refs, return_when=asyncio.FIRST_COMPLETED)
        return [await each for each in done], len(pending)

    assert run(main()) == (["quick"], 1)


def test_asyncio_wait_takes_references_wrapped_as_futures(gate):
    async def main():
        slow, quick = map(asyncio.ensure_future, [gated.remote(gate), echo.remote("quick")])
        done, pending = await asyncio.wait([slow, quick], return_when=asyncio.FIRST_COMPLETED)
        assert (done, pending) == ({quick}, {slow})
        return quick.result()

    assert run(main()) == "quick"


def test_one_awaiters_timeout_disturbs_no_other_nor_the_task(gate):
    ref = gated.remote(gate, "late")

    async def main():
        patient = asyncio.ensure_future(ref)
        for _ in range(3):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(ref, 0.01)
        gate.open()
        return await patient, await ref

    assert run(main()) == ("late", "late")


def test_loops_on_several_threads_can_await_one_reference(gate):
    ref = gated.remote(gate, "shared")
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = [pool.submit(run, value_of(ref)) for _ in range(4)]
        gate.wait_for_arrivals()
        gate.open()
        assert [each.result() for each in results] == ["shared"] * 4


def test_loop_that_closed_while_awaiting_harms_nobody(gate):
    ref = gated.remote(gate, "late")

    async def abandon():
        ref.as_future()

    run(abandon())
    gate.open()
    assert run(value_of(ref)) == "late"
    assert run(value_of(echo.remote("next"))) == "next"


def test_task_can_await_a_borrowed_reference(gate):
    @ray.remote
    def relay(refs):
        async def main():
            asyncio.get_running_loop().call_later(0.02, gate.open)
            return await refs[0]

        return asyncio.run(main())

    assert get(relay.remote([gated.remote(gate, "late")])) == "late"


def test_as_future_gives_an_asyncio_future():
    async def main():
        future = echo.remote(1).as_future()
        assert isinstance(future, asyncio.Future)
        return await future

    assert run(main()) == 1


def test_future_resolves_while_nobody_calls_the_api(gate):
    future = gated.remote(gate, "late").future()
    assert isinstance(future, concurrent.futures.Future)
    assert not future.done()
    gate.open()
    assert future.result(PATIENCE) == "late"


def test_future_of_a_ready_reference_resolves():
    assert ray.put(1).future().result(PATIENCE) == 1


def test_futures_work_with_as_completed():
    futures = [echo.remote(n).future() for n in range(200)]
    done = concurrent.futures.as_completed(futures, PATIENCE)
    assert sorted(future.result() for future in done) == list(range(200))


def test_future_carries_every_kind_of_failure(gate):
    counter = Counter.remote()
    cancelled = gated.remote(gate)
    futures = {
        KeyError: fail.remote(KeyError()).future(),
        TaskCancelledError: cancelled.future(),
        ActorDiedError: counter.gated.remote(gate).future(),
    }
    ray.cancel(cancelled)
    ray.kill(counter)
    for error_class, future in futures.items():
        assert isinstance(future.exception(PATIENCE), error_class)


def test_cancelling_a_future_leaves_the_task_and_other_futures(gate):
    ref = gated.remote(gate, "late")
    dropped, kept = ref.future(), ref.future()
    dropped.cancel()
    gate.open()
    assert kept.result(PATIENCE) == "late"


def test_done_callback_can_submit_more_work(gate):
    submitted = queue.SimpleQueue()
    future = gated.remote(gate, 1).future()
    future.add_done_callback(lambda done: submitted.put(echo.remote(done.result() + 1)))
    gate.open()
    assert get(submitted.get(timeout=PATIENCE)) == 2


def test_done_callback_can_block_in_get(gate):
    results = queue.SimpleQueue()
    future = gated.remote(gate).future()
    future.add_done_callback(lambda _: results.put(get(echo.remote("inner"))))
    gate.open()
    assert results.get(timeout=PATIENCE) == "inner"
