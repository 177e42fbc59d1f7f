"""Seeded random programs, compared with what running them one step at a time would give."""

import contextlib
import gc
import os
import random
import signal
import time

import pytest
from samples import Counter
from support import MIB, Journal, available, get, wait_all, wait_until

import skate as ray
from skate.exceptions import RayActorError

pytestmark = pytest.mark.usefixtures("runtime")

FAILED = "failed"


class StepError(Exception):
    pass


def combine(salt, numbers):
    return hash((salt, *numbers)) % 10**9


def step(salt, size, fails, nested, *direct):
    """Mix the inputs into a number, and pad it so that some results go through the store."""
    inputs = [*direct, *ray.get(nested)]
    for number, padding in inputs:
        assert padding == bytes([number % 256]) * len(padding), "an input was overwritten"
    if fails:
        raise StepError
    return padded(combine(salt, [number for number, _ in inputs]), size)


def padded(number, size):
    return number, bytes([number % 256]) * size


remote_step = ray.remote(max_retries=-1)(step)


@ray.remote(max_retries=-1)
def delegated_step(*arguments):
    return ray.get(remote_step.remote(*arguments))


def build_graph(rng, steps, targets):
    """Submit a random graph, dropping references as it grows. Return (ref, expected) pairs."""
    live = []
    for salt in range(steps):
        size = rng.choice([0, 0, 60_000, 200_000])
        if len(live) < 3 or rng.random() < 0.15:
            live.append((ray.put(padded(salt, size)), salt))
            continue
        direct, nested = (rng.choices(live, k=rng.randrange(limit)) for limit in (3, 2))
        fails = rng.random() < 0.04
        ref = rng.choice(targets).remote(
            salt, size, fails, [ref for ref, _ in nested], *(ref for ref, _ in direct)
        )
        numbers = [expected for _, expected in direct + nested]
        live.append((ref, FAILED if fails or FAILED in numbers else combine(salt, numbers)))
        if rng.random() < 0.5:
            del live[rng.randrange(len(live))]
    return live


def outcome(ref):
    try:
        return get(ref)[0]
    except StepError:
        return FAILED


def assert_everything_comes_back():
    def is_idle():
        gc.collect()
        store = ray.cluster_resources()["object_store_memory"]
        return available("CPU") == 4 and store - available("object_store_memory") < MIB / 8

    wait_until(is_idle, "the CPUs and the store are free")


def kill_quietly(pid):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize("seed", range(4))
def test_task_graph_matches_its_sequential_model(seed):
    stepper = ray.remote(type("Stepper", (), {"step": staticmethod(step)})).remote()
    targets = [remote_step, remote_step, delegated_step, stepper.step]
    graph = build_graph(random.Random(seed), 120, targets)
    assert [outcome(ref) for ref, _ in graph] == [expected for _, expected in graph]
    del graph, targets, stepper
    assert_everything_comes_back()


@pytest.mark.parametrize("seed", range(2))
def test_task_graph_survives_workers_that_die_at_random_moments(seed):
    @ray.remote(max_retries=-1)
    def doomed_step(*arguments):
        """Sometimes set a fuse that ends this worker in this task, a later one, or between two."""
        if random.random() < 0.15:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 3e-3))
        return step(*arguments)

    graph = build_graph(random.Random(seed), 120, [doomed_step, doomed_step, delegated_step])
    assert [outcome(ref) for ref, _ in graph] == [expected for _, expected in graph]
    del graph
    assert_everything_comes_back()


def test_each_kill_fails_at_most_one_task_and_none_runs_twice(tmp_path):
    rng, started = random.Random(0), Journal(tmp_path / "started")

    @ray.remote(max_retries=0)
    def work(n):
        started.write(f"{n} {os.getpid()}")
        time.sleep(0.001)
        return n

    refs = [work.remote(n) for n in range(400)]
    moments = sorted(rng.sample(range(1, 380), 10))
    for moment in moments:
        kill_quietly(int(started.wait_for(moment)[-1].split()[1]))
    wait_all(refs)
    failures = 0
    for n, ref in enumerate(refs):
        try:
            assert get(ref) == n
        except ray.exceptions.WorkerCrashedError:
            failures += 1
    assert failures <= len(moments)
    numbers = [line.split()[0] for line in started.read()]
    assert len(numbers) == len(set(numbers))


@pytest.mark.parametrize("retries", [0, -1])
def test_actor_calls_keep_their_order_through_random_kills(tmp_path, retries):
    rng, started = random.Random(retries), Journal(tmp_path / "started")

    def work(n):
        started.write(f"{n} {os.getpid()}")
        time.sleep(0.0005)
        return n

    actor = Counter.options(max_restarts=-1, max_task_retries=retries).remote()
    refs = [actor.call.remote(work, n) for n in range(300)]
    moments = sorted(rng.sample(range(1, 280), 6))
    for moment in moments:
        kill_quietly(int(started.wait_for(moment)[-1].split()[1]))
    answered = []
    for ref in refs:
        with contextlib.suppress(RayActorError):
            answered.append(get(ref))
    runs = [int(line.split()[0]) for line in started.read()]
    if retries:
        assert answered == list(dict.fromkeys(runs)) == list(range(300))
    else:
        assert runs == sorted(set(runs)), "a call ran twice or out of order"
        assert set(answered) <= set(runs)
        assert len(answered) >= 300 - len(moments)
