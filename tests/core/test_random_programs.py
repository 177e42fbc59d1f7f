"""Calls made while their workers are killed at seeded random moments."""

import contextlib
import os
import random
import signal
import time

import pytest
from samples import Counter
from support import Journal, get, wait_all

import skate as ray
from skate.exceptions import RayActorError

pytestmark = pytest.mark.usefixtures("runtime")


def kill_quietly(pid):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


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
