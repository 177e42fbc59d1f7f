"""Which worker gets which task, and how many workers there are."""

import os
import time

import psutil
from samples import Counter, call, echo, gated
from support import PATIENCE, Gate, get, hold_gil, is_running, wait_until

import skate as ray


def test_workers_are_reused(start_runtime):
    start_runtime(num_cpus=2)
    assert len(set(get([call.remote(os.getpid) for _ in range(500)]))) <= 2


def test_actor_does_not_inherit_a_used_worker(start_runtime):
    start_runtime(num_cpus=1)
    used = get(call.remote(os.getpid))
    counter = Counter.remote()
    own = get(counter.pid.remote())
    assert own != used
    assert own not in get([call.remote(os.getpid) for _ in range(20)])


def test_short_tasks_are_not_stranded_behind_a_long_one(start_runtime, gate):
    start_runtime(num_cpus=2)
    get([echo.remote() for _ in range(200)])
    before = [echo.remote(n) for n in range(100)]
    gated.remote(gate)
    after = [echo.remote(n) for n in range(100, 300)]
    assert get(before + after) == list(range(300))


def test_running_task_can_wait_for_one_queued_behind_it(start_runtime, gate):
    start_runtime(num_cpus=2)
    get([echo.remote() for _ in range(200)])
    waiter = gated.remote(gate, "released")
    call.remote(gate.open)
    assert get(waiter) == "released"


def test_running_task_can_get_one_queued_behind_it_on_one_cpu(start_runtime, gate):
    start_runtime(num_cpus=1)
    mailbox = Counter.remote([])

    def read_mail():
        gate.pass_through()
        return ray.get(ray.get(mailbox.add.remote([]))[0])

    waiter = call.remote(read_mail)
    gate.wait_for_arrivals()
    get(mailbox.add.remote([echo.remote("queued")]))
    gate.open()
    assert get(waiter) == "queued"


def test_every_way_of_blocking_gives_the_cpu_back(start_runtime):
    @ray.remote
    def letters():
        yield from "ab"

    start_runtime(num_cpus=1)
    assert get(call.remote(lambda: ray.get(call.remote(lambda: ray.get(echo.remote(1)))))) == 1
    assert get(call.remote(lambda: len(ray.wait([echo.remote()])[0]))) == 1
    assert get(call.remote(lambda: ray.get(list(letters.remote())))) == ["a", "b"]


def test_long_backlog_does_not_starve_other_work(start_runtime, gate):
    def dawdle():
        if not gate.is_open():
            time.sleep(0.05)

    start_runtime(num_cpus=2)
    backlog = [call.remote(dawdle) for _ in range(60 * PATIENCE)]
    get(backlog[0])
    other_owner = Counter.remote()
    assert get(other_owner.call.remote(lambda: ray.get(echo.remote("turn")))) == "turn"
    assert get(Counter.options(num_cpus=1).remote().add.remote()) == 1


def test_tasks_of_one_caller_start_in_the_order_of_submission(start_runtime):
    start_runtime(num_cpus=1)
    times = get([call.remote(time.monotonic_ns) for _ in range(300)])
    assert times == sorted(times)


def test_extra_workers_retire_and_their_values_stay(start_runtime, gate):
    def make(n):
        gate.pass_through()
        return [ray.put(n)]

    start_runtime(num_cpus=1)
    refs = [call.options(num_cpus=0).remote(make, n) for n in range(6)]
    workers = [psutil.Process(pid) for pid in gate.wait_for_arrivals(6)]
    gate.open()
    kept = [box[0] for box in get(refs)]
    wait_until(lambda: sum(map(is_running, workers)) <= 2, "the idle extras retire")
    assert get(kept) == list(range(6))


def test_nothing_is_taken_for_dead_while_it_holds_the_gil(start_runtime, tmp_path):
    """The driver, a task and an actor each hold theirs for the same ten seconds."""
    started, worked = Gate(tmp_path / "started"), Gate(tmp_path / "worked")

    def hog():
        started.arrive()
        hold_gil(10)
        return os.getpid()

    def work_meanwhile(refs):
        started.arrive()
        time.sleep(2)
        lent = ray.get(refs)
        made = ray.get([echo.remote(n) for n in range(100)])
        fresh = ray.get(Counter.remote().add.remote())
        worked.arrive()
        return lent, len(made), fresh

    start_runtime()
    counter, bystander = Counter.remote(), Counter.remote()
    hogs = [call.options(max_retries=0).remote(hog), counter.call.remote(hog)]
    meanwhile = bystander.call.remote(work_meanwhile, [ray.put("small"), ray.put(bytes(500_000))])
    pids = started.wait_for_arrivals(3)
    hold_gil(10)
    assert worked.arrivals(), "a borrower could not work while the driver was busy"
    assert get(meanwhile) == (["small", bytes(500_000)], 100, 1)
    assert set(get(hogs)) < set(pids)
    assert get(counter.add.remote()) == 1


def test_recursion_finishes_within_the_usual_limit_on_open_files(start_driver):
    start_driver("""
        import resource

        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))

        import skate as ray

        @ray.remote
        def fib(n):
            return n if n < 2 else sum(ray.get([fib.remote(n - 1), fib.remote(n - 2)]))

        ray.init(num_cpus=2)
        assert ray.get(fib.remote(15)) == 610
    """).finish()


def test_workers_draw_different_random_numbers(start_driver):
    start_driver("""
        import random

        import numpy as np

        import skate as ray

        def draw():
            return random.random(), np.random.random(), np.random.default_rng().random()

        @ray.remote
        class Sampler:
            def draw(self):
                return draw()

        random.seed(0)
        np.random.seed(0)
        ray.init(num_cpus=2)
        once = ray.remote(max_calls=1)(draw)
        draws = [draw()]
        for _ in range(3):  # Later rounds come from a fork server that has seen NumPy in use.
            draws += ray.get([once.remote(), once.remote(), Sampler.remote().draw.remote()])
        for column in zip(*draws):
            assert len(set(column)) == len(draws), column
    """).finish()
