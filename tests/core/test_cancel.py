"""Cancelling tasks and actor calls, at each stage of their life."""

import asyncio
import os
import signal
import time

import pytest
from samples import Counter, call, echo, gated
from support import Gate, Journal, get, stays_pending, wait_for_exit, wait_until

import skate as ray
from skate.exceptions import TaskCancelledError, WorkerCrashedError

pytestmark = pytest.mark.usefixtures("runtime")


def assert_cancelled(ref):
    with pytest.raises(TaskCancelledError):
        get(ref)


@pytest.mark.parametrize("force", [False, True])
def test_cancelling_a_task_that_awaits_an_argument_spares_the_producer(gate, force):
    producer = gated.remote(gate, "made")
    consumer = echo.remote(producer)
    ray.cancel(consumer, force=force)
    assert_cancelled(consumer)
    gate.open()
    assert get(producer) == "made"
    assert_cancelled(consumer)


def test_cancelled_queued_tasks_fail_at_once_and_never_run(gate, tmp_path):
    journal = Journal(tmp_path / "ran")
    running = [gated.remote(gate) for _ in range(4)]
    gate.wait_for_arrivals(4)
    queued = [call.remote(journal.write, n) for n in range(200)]
    for ref in queued[::2]:
        ray.cancel(ref)
    for ref in queued[::2]:
        assert_cancelled(ref)
    gate.open()
    get(running + queued[1::2])
    assert sorted(map(int, journal.read())) == list(range(1, 200, 2))


def test_task_that_fits_nowhere_can_be_cancelled():
    ref = echo.options(resources={"unobtainable": 1}).remote()
    ray.cancel(ref)
    assert_cancelled(ref)


@pytest.mark.parametrize("activity", ["sleep", "spin", "get"])
def test_running_task_is_interrupted(gate, activity):
    @ray.remote
    def busy(refs):
        gate.arrive()
        if activity == "sleep":
            time.sleep(600)
        elif activity == "get":
            ray.get(refs)
        while True:
            pass

    never = echo.options(resources={"unobtainable": 1}).remote()
    ref = busy.remote([never])
    gate.wait_for_arrivals()
    ray.cancel(ref)
    assert_cancelled(ref)
    ray.cancel(never)


def test_interrupted_task_sees_keyboard_interrupt_and_cleans_up(gate, tmp_path):
    journal = Journal(tmp_path / "seen")

    @ray.remote
    def tidy():
        try:
            gate.pass_through()
        except BaseException as error:
            journal.write(isinstance(error, KeyboardInterrupt))
            raise

    ref = tidy.remote()
    gate.wait_for_arrivals()
    ray.cancel(ref)
    assert_cancelled(ref)
    assert journal.wait_for(1) == ["True"]


def test_force_kills_a_task_that_ignores_the_interrupt(gate):
    @ray.remote(max_calls=1)
    def stubborn():
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        while not gate.is_open():
            try:
                gate.pass_through()
            except BaseException:
                continue

    ref = stubborn.remote()
    pid = gate.wait_for_arrivals()[0]
    ray.cancel(ref)
    ray.cancel(ref, force=True)
    with pytest.raises((TaskCancelledError, WorkerCrashedError)):
        get(ref)
    wait_for_exit(pid)


@pytest.mark.parametrize("force", [False, True])
def test_cancelled_task_is_not_retried(gate, force):
    ref = gated.options(max_retries=-1, retry_exceptions=True).remote(gate)
    gate.wait_for_arrivals()
    ray.cancel(ref, force=force)
    assert_cancelled(ref)
    assert len(gate.arrivals()) == 1


def test_cancellation_reaches_dependants_and_sibling_returns(gate):
    first, second = gated.options(num_returns=2).remote(gate, (1, 2))
    dependant = echo.remote(second)
    gate.wait_for_arrivals()
    ray.cancel(first)
    for ref in (first, second, dependant):
        assert_cancelled(ref)


@pytest.mark.parametrize("force", [False, True])
def test_cancelling_a_finished_task_changes_nothing(force):
    ref = echo.remote("kept")
    get(ref)
    ray.cancel(ref, force=force)
    ray.cancel(ref, force=force)
    assert get(ref) == "kept"


def test_cancellation_never_hits_the_workers_next_task():
    @ray.remote(max_retries=0)
    def brief(n):
        time.sleep(0.0005)
        return n

    for n in range(150):
        victim = brief.remote(n)
        bystanders = [brief.remote(k) for k in range(6)]
        time.sleep(n % 10 * 0.0001)  # Sweep the moment at which the victim finishes.
        ray.cancel(victim)
        assert get(bystanders) == list(range(6))
        try:
            assert get(victim) == n
        except TaskCancelledError:
            continue


def test_borrower_can_cancel(gate):
    ref = gated.remote(gate)
    gate.wait_for_arrivals()
    get(call.remote(lambda refs: ray.cancel(refs[0]), [ref]))
    assert_cancelled(ref)


@pytest.mark.parametrize("recursive", [True, False])
def test_children_are_cancelled_only_if_recursive(gate, tmp_path, recursive):
    outcome = Journal(tmp_path / "outcome")

    @ray.remote
    def child():
        try:
            gate.pass_through()
        except KeyboardInterrupt:
            outcome.write("interrupted")
            raise
        outcome.write("finished")

    parent = call.remote(lambda: ray.get(child.remote()))
    gate.wait_for_arrivals()
    ray.cancel(parent, recursive=recursive)
    assert_cancelled(parent)
    if not recursive:
        gate.open()
    assert outcome.wait_for(1) == ["interrupted" if recursive else "finished"]


def test_cancelled_actor_call_is_skipped_and_later_calls_run(gate):
    counter = Counter.remote()
    counter.gated.remote(gate)
    gate.wait_for_arrivals()
    skipped, later = counter.add.remote(100), counter.add.remote(1)
    ray.cancel(skipped)
    stays_pending(later)  # Cancelling is asynchronous; give it time to reach the actor.
    gate.open()
    assert get(later) == 1
    assert_cancelled(skipped)


def test_cancelled_actor_call_that_awaits_an_argument_unblocks_later_calls(gate):
    counter = Counter.remote()
    stuck = counter.add.remote(gated.remote(gate, 100))
    later = counter.add.remote(1)
    ray.cancel(stuck)
    assert get(later) == 1
    assert_cancelled(stuck)


def test_running_call_of_a_plain_actor_can_see_that_it_was_cancelled(gate, tmp_path):
    noticed = Gate(tmp_path / "noticed")

    def poll():
        gate.arrive()
        wait_until(ray.get_runtime_context().is_canceled, "the call is cancelled")
        noticed.arrive()

    counter = Counter.remote()
    ref = counter.call.remote(poll)
    gate.wait_for_arrivals()
    ray.cancel(ref)
    assert_cancelled(ref)
    noticed.wait_for_arrivals()
    assert not get(counter.call.remote(lambda: ray.get_runtime_context().is_canceled()))


def test_running_call_of_an_async_actor_gets_cancelled_error(gate):
    @ray.remote
    class Sleeper:
        cancelled = False

        async def sleep(self):
            try:
                gate.arrive()
                await asyncio.sleep(600)
            except asyncio.CancelledError:
                self.cancelled = True
                raise

        async def report(self):
            return self.cancelled, os.getpid()

    sleeper = Sleeper.remote()
    ref = sleeper.sleep.remote()
    (pid,) = gate.wait_for_arrivals()
    ray.cancel(ref)
    assert_cancelled(ref)
    wait_until(lambda: get(sleeper.report.remote()) == (True, pid), "the coroutine is cancelled")


def test_actor_call_cannot_be_cancelled_by_force(gate):
    counter = Counter.remote()
    with pytest.raises(ValueError, match="force"):
        ray.cancel(counter.gated.remote(gate), force=True)
