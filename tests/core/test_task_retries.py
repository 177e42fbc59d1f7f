"""A task is retried when its worker dies, or on request when it raises."""

import os
import signal
import sys
import time

import pytest
from samples import call, echo, gated
from support import PATIENCE, Journal, get, kill, wait_for_exit

import skate as ray
from skate.exceptions import WorkerCrashedError

pytestmark = pytest.mark.usefixtures("runtime")


@pytest.fixture
def attempts(tmp_path):
    return Journal(tmp_path / "attempts")


@ray.remote
def crash_until(attempts, lucky):
    if attempts.write() < lucky:
        os._exit(1)
    return "done"


@ray.remote
def raise_until(attempts, lucky, error_class=KeyError):
    if (attempt := attempts.write()) < lucky:
        raise error_class(attempt)
    return "done"


def test_killed_workers_task_is_retried(gate):
    ref = gated.remote(gate, "done")
    kill(gate.wait_for_arrivals()[0])
    gate.open()
    assert get(ref) == "done"
    assert len(gate.arrivals()) == 2


@pytest.mark.parametrize(
    ("options", "runs"), [({}, 4), ({"max_retries": 0}, 1), ({"max_retries": 1}, 2)]
)
def test_crashing_task_fails_when_its_retries_are_spent(attempts, options, runs):
    with pytest.raises(WorkerCrashedError):
        get(crash_until.options(**options).remote(attempts, 99))
    assert len(attempts.read()) == runs


def test_retries_can_be_unlimited(attempts):
    assert get(crash_until.options(max_retries=-1).remote(attempts, 7)) == "done"


@pytest.mark.parametrize(
    ("die", "cause"),
    [
        (lambda: os._exit(37), r"\b37\b"),
        (lambda: sys.exit(38), r"\b38\b"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL"),
    ],
    ids=["_exit", "sys.exit", "signal"],
)
def test_final_error_names_the_signal_or_exit_code(die, cause):
    with pytest.raises(WorkerCrashedError, match=cause):
        get(call.options(max_retries=0).remote(die))


def test_exit_with_status_zero_is_still_a_crash():
    with pytest.raises(WorkerCrashedError):
        get(call.options(max_retries=0).remote(sys.exit, 0))


def test_crash_fails_the_tasks_dependants():
    with pytest.raises(WorkerCrashedError):
        get(echo.remote(call.options(max_retries=0).remote(os._exit, 1)))


def test_retry_gets_arguments_that_the_caller_has_dropped(gate):
    ref = gated.remote(gate, ray.put(b"x" * 500_000))
    kill(gate.wait_for_arrivals()[0])
    gate.open()
    assert get(ref) == b"x" * 500_000


def test_queued_tasks_are_not_charged_for_the_death_of_other_tasks_workers(gate):
    once = gated.options(max_retries=0)
    running = [once.remote(gate) for _ in range(4)]
    pids = gate.wait_for_arrivals(4)
    queued = [echo.options(max_retries=0).remote(n) for n in range(100)]
    for pid in pids:
        kill(pid)
    assert get(queued) == list(range(100))
    for ref in running:
        with pytest.raises(WorkerCrashedError):
            get(ref)


def test_death_of_an_idle_worker_fails_no_task():
    for _ in range(3):
        kill(get(call.options(max_retries=0).remote(os.getpid)))
    assert get([echo.options(max_retries=0).remote(n) for n in range(20)]) == list(range(20))


def test_death_is_noticed_although_a_forked_child_holds_the_workers_sockets():
    @ray.remote(max_retries=0)
    def fork_and_die():
        if os.fork() == 0:
            time.sleep(PATIENCE + 5)
        os._exit(1)

    with pytest.raises(WorkerCrashedError):
        get(fork_and_die.remote())


def test_parent_that_is_killed_while_waiting_is_retried(gate, attempts):
    @ray.remote
    def parent():
        attempts.write(os.getpid())
        return ray.get(gated.remote(gate, "child"))

    ref = parent.remote()
    gate.wait_for_arrivals()
    kill(int(attempts.read()[0]))
    gate.open()
    assert get(ref) == "child"


def test_exception_is_not_retried_by_default(attempts):
    with pytest.raises(KeyError):
        get(raise_until.remote(attempts, 2))
    assert len(attempts.read()) == 1


def test_exception_is_retried_on_request(attempts):
    assert get(raise_until.options(retry_exceptions=True).remote(attempts, 4)) == "done"


def test_last_attempts_exception_is_the_one_raised(attempts):
    with pytest.raises(KeyError) as caught:
        get(raise_until.options(retry_exceptions=True, max_retries=2).remote(attempts, 99))
    assert caught.value.args == (3,)


def test_listed_exceptions_and_their_subclasses_are_retried(attempts):
    task = raise_until.options(retry_exceptions=[OSError, LookupError])
    assert get(task.remote(attempts, 3, KeyError)) == "done"


def test_unlisted_exception_is_not_retried(attempts):
    with pytest.raises(ValueError):
        get(raise_until.options(retry_exceptions=[LookupError]).remote(attempts, 3, ValueError))
    assert len(attempts.read()) == 1


def test_crashes_and_exceptions_share_one_budget(attempts):
    @ray.remote(max_retries=3, retry_exceptions=True)
    def alternate():
        if attempts.write() % 2:
            os._exit(1)
        raise KeyError

    with pytest.raises(KeyError):
        get(alternate.remote())
    assert len(attempts.read()) == 4


def test_max_calls_replaces_the_worker_without_costing_a_retry():
    @ray.remote(max_calls=1, max_retries=0)
    def pid():
        return os.getpid()

    pids = get([pid.remote() for _ in range(8)])
    assert len(set(pids)) == 8
    for each in pids:
        wait_for_exit(each)


def test_max_calls_counts_per_worker():
    @ray.remote(max_calls=2)
    def pid():
        return os.getpid()

    pids = get([pid.remote() for _ in range(12)])
    assert max(map(pids.count, pids)) <= 2
