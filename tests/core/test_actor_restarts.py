"""An actor whose process dies restarts or fails its calls; no call runs twice unasked."""

import os
import time

import pytest
from samples import Counter, call
from support import MIB, MOMENT, Journal, get, kill, stays_pending, wait_for_exit

import skate as ray
from skate.exceptions import ActorDiedError, RayActorError

pytestmark = pytest.mark.usefixtures("runtime")


@pytest.fixture
def attempts(tmp_path):
    return Journal(tmp_path / "attempts")


def crash_until(attempts, lucky):
    if attempts.write() < lucky:
        os._exit(1)
    return "done"


def test_death_by_signal_fails_all_calls_and_names_the_signal(gate):
    counter = Counter.remote()
    running, queued = counter.gated.remote(gate), counter.add.remote()
    kill(gate.wait_for_arrivals()[0])
    from_task = call.remote(lambda: ray.get(counter.add.remote()))
    for ref in (running, queued, counter.add.remote(), from_task):
        with pytest.raises(ActorDiedError, match="SIGKILL"):
            get(ref)


def test_death_by_exit_names_the_class_and_the_exit_code():
    with pytest.raises(ActorDiedError, match=r"\b37\b") as caught:
        get(Counter.remote().crash.remote(37))
    assert "Counter" in str(caught.value)


def test_restart_reruns_the_constructor_under_the_same_id_and_name():
    def reconstructed():
        return ray.get_runtime_context().was_current_actor_reconstructed

    counter = Counter.options(name="phoenix", max_restarts=1).remote(10)
    assert get([counter.add.remote(), counter.call.remote(reconstructed)]) == [11, False]
    kill(get(counter.pid.remote()))
    assert get([counter.add.remote(), counter.call.remote(reconstructed)]) == [11, True]
    assert ray.get_actor("phoenix")._actor_id == counter._actor_id


def test_restart_gets_constructor_arguments_that_the_caller_has_dropped():
    counter = Counter.options(max_restarts=1, max_task_retries=1).remote(ray.put(bytes(MIB)))
    pid = get(counter.pid.remote())
    time.sleep(MOMENT)
    kill(pid)
    assert get(counter.add.remote(b"")) == bytes(MIB)


def test_actor_dies_for_good_when_its_restarts_are_spent():
    counter = Counter.options(max_restarts=2).remote()
    for _ in range(3):
        kill(get(counter.pid.remote()))
    with pytest.raises(ActorDiedError):
        get(counter.add.remote())


def test_call_that_was_running_is_not_repeated_by_default(attempts):
    counter = Counter.options(max_restarts=-1).remote()
    with pytest.raises(RayActorError):
        get(counter.call.remote(crash_until, attempts, 2))
    assert get(counter.add.remote()) == 1
    assert len(attempts.read()) == 1


def test_calls_that_had_not_started_run_in_order_after_the_restart(gate):
    counter = Counter.options(max_restarts=1).remote()
    running = counter.gated.remote(gate)
    queued = [counter.add.remote() for _ in range(200)]
    kill(gate.wait_for_arrivals()[0])
    queued += [counter.add.remote() for _ in range(200)]
    assert get(queued) == list(range(1, 401))
    with pytest.raises(RayActorError):
        get(running)


def test_calls_that_had_finished_are_not_repeated(gate, attempts):
    counter = Counter.options(max_restarts=1, max_task_retries=-1).remote()
    finished = [counter.call.remote(attempts.write, n) for n in range(50)]
    running = counter.gated.remote(gate)
    (pid,) = gate.wait_for_arrivals()
    get(finished)
    kill(pid)
    gate.open()
    get(running)
    assert attempts.read() == [str(n) for n in range(50)]


def test_threaded_actor_fails_its_running_calls_and_resends_the_rest(gate):
    counter = Counter.options(max_restarts=1, max_concurrency=2).remote()
    running = [counter.gated.remote(gate) for _ in range(2)]
    pid = gate.wait_for_arrivals(2)[0]
    queued = [counter.call.remote(int, n) for n in range(10)]
    assert stays_pending(*queued)
    kill(pid)
    assert get(queued) == list(range(10))
    for ref in running:
        with pytest.raises(RayActorError):
            get(ref)
    assert len(gate.arrivals()) == 2


def test_call_made_during_a_slow_restart_waits_for_it(gate, attempts):
    @ray.remote(max_restarts=1)
    class SlowToReturn:
        def __init__(self):
            if attempts.write() > 1:
                gate.pass_through()

        def pid(self):
            return os.getpid()

    actor = SlowToReturn.remote()
    kill(get(actor.pid.remote()))
    (pid,) = gate.wait_for_arrivals()
    ref = actor.pid.remote()
    assert stays_pending(ref)
    gate.open()
    assert get(ref) == pid


def test_running_call_is_retried_in_order_on_request(attempts):
    counter = Counter.options(max_restarts=-1, max_task_retries=2).remote()
    refs = [counter.call.remote(crash_until, attempts, 3), counter.call.remote(attempts.write)]
    assert get(refs) == ["done", 4]


def test_call_fails_when_its_retries_are_spent(attempts):
    counter = Counter.options(max_restarts=-1, max_task_retries=1).remote()
    with pytest.raises(RayActorError):
        get(counter.call.remote(crash_until, attempts, 99))
    assert len(attempts.read()) == 2


def test_retries_of_a_call_override_the_methods_which_override_the_actors(attempts):
    @ray.remote(max_restarts=-1, max_task_retries=0)
    class Fragile:
        @ray.method(max_task_retries=1)
        def work(self, lucky):
            return crash_until(attempts, lucky)

    fragile = Fragile.remote()
    assert get(fragile.work.remote(2)) == "done"
    assert get(fragile.work.options(max_task_retries=2).remote(5)) == "done"


def test_method_exception_is_retried_only_on_request(attempts):
    @ray.remote(max_task_retries=3)
    class Flaky:
        @ray.method(retry_exceptions=[KeyError])
        def work(self, error_class, lucky):
            if attempts.write() < lucky:
                raise error_class
            return len(attempts.read())

    flaky = Flaky.remote()
    assert get(flaky.work.remote(KeyError, 3)) == 3
    with pytest.raises(ValueError):
        get(flaky.work.remote(ValueError, 99))
    with pytest.raises(KeyError):
        get(flaky.work.options(retry_exceptions=False).remote(KeyError, 99))
    assert len(attempts.read()) == 5


def test_crash_in_the_constructor_uses_a_restart(attempts):
    @ray.remote(max_restarts=2)
    class Shaky:
        def __init__(self):
            crash_until(attempts, 3)

    assert get(Shaky.remote().__ray_ready__.remote())


def test_exception_in_the_constructor_is_final(attempts):
    @ray.remote(max_restarts=3)
    class Broken:
        def __init__(self):
            raise KeyError(attempts.write())

    with pytest.raises(ActorDiedError):
        get(Broken.remote().__ray_ready__.remote())
    assert len(attempts.read()) == 1


def test_kill_allows_a_restart_only_on_request():
    counter = Counter.options(max_restarts=-1, max_task_retries=-1).remote()
    first = get(counter.pid.remote())
    ray.kill(counter, no_restart=False)
    wait_for_exit(first)
    second = get(counter.pid.remote())
    ray.kill(counter)
    wait_for_exit(second)
    with pytest.raises(ActorDiedError):
        get(counter.pid.remote())


def test_every_holder_of_a_handle_follows_the_restart():
    counter = Counter.options(max_restarts=1, max_task_retries=1).remote()
    client = Counter.remote()

    def ask():
        return ray.get(counter.pid.remote())

    kill(get(client.call.remote(ask)))
    assert get(client.call.remote(ask)) == get(counter.pid.remote())
