"""How actors are named, how long they live and how they end."""

import asyncio
import atexit
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from samples import Counter, Holder, call, fail
from support import MOMENT, get, is_running, kill, wait_for_exit, wait_until

import skate as ray
from skate.exceptions import ActorAlreadyExistsError, ActorDiedError, RayActorError

pytestmark = pytest.mark.usefixtures("runtime")


@pytest.fixture
def name(request):
    return request.node.name


def assert_dead(ref, match=None):
    with pytest.raises(ActorDiedError, match=match):
        get(ref)


def is_registered(name):
    try:
        ray.get_actor(name)
    except ValueError:
        return False
    return True


def test_named_actor_is_found_at_once_by_drivers_and_tasks(name):
    counter = Counter.options(name=name).remote()
    assert ray.get_actor(name) == counter
    assert get(ray.get_actor(name).add.remote()) == 1
    assert get(call.remote(lambda: ray.get(ray.get_actor(name).add.remote()))) == 2


def test_handle_from_a_name_knows_signatures_and_method_options(name):
    @ray.remote
    class Splitter:
        @ray.method(num_returns=2)
        def split(self, text):
            return tuple(text)

    splitter = Splitter.options(name=name).remote()
    assert get(ray.get_actor(name).split.remote("ab")) == ["a", "b"]
    with pytest.raises(TypeError, match="text"):
        ray.get_actor(name).split.remote()
    ray.kill(splitter)


def test_unknown_name_is_an_error_that_gives_it():
    with pytest.raises(ValueError, match="nobody"):
        ray.get_actor("nobody")


def test_taken_name_is_refused_and_its_actor_is_unharmed(name):
    counter = Counter.options(name=name).remote(1)
    with pytest.raises(ActorAlreadyExistsError, match=name):
        Counter.options(name=name).remote()
    assert get(counter.add.remote()) == 2


def test_namespaces_keep_names_apart(name):
    actors = [Counter.options(name=name, namespace=space).remote(space) for space in "ab"]
    assert [ray.get_actor(name, namespace=space) for space in "ab"] == actors
    assert not is_registered(name)


def test_get_if_exists_creates_only_one_actor_in_a_race(name):
    def obtain(start):
        return Counter.options(name=name, get_if_exists=True, lifetime="detached").remote(start)

    from_tasks = [call.remote(obtain, n) for n in range(4)]
    with ThreadPoolExecutor(4) as pool:
        handles = list(pool.map(obtain, range(4))) + get(from_tasks)
    assert len(set(get([handle.pid.remote() for handle in handles]))) == 1
    ray.kill(handles[0])


def test_name_can_be_reused_straight_after_a_kill(name):
    for start in range(3):
        counter = Counter.options(name=name).remote(start)
        assert get(ray.get_actor(name).add.remote(0)) == start
        ray.kill(counter)
    assert not is_registered(name)


def test_actor_ends_with_its_last_handle(name):
    counter = Counter.options(name=name).remote()
    pid = get(counter.pid.remote())
    del counter
    wait_for_exit(pid)
    wait_until(lambda: not is_registered(name), "the name is free")


def test_calls_finish_after_the_last_handle_is_dropped(gate):
    counter = Counter.remote()
    counter.gated.remote(gate)
    refs = [counter.add.remote() for _ in range(10)]
    del counter
    (pid,) = gate.wait_for_arrivals()
    gate.open()
    assert get(refs) == list(range(1, 11))
    wait_for_exit(pid)


def test_borrowed_handle_keeps_the_actor_alive():
    counter = Counter.remote()
    pid = get(counter.pid.remote())
    holder = Holder.remote(counter)
    del counter
    get(holder.pid.remote())
    time.sleep(MOMENT)
    assert get(holder.apply.remote(lambda kept: ray.get(kept.add.remote()))) == 1
    holder.keep.remote(None)
    wait_for_exit(pid)


def test_handle_inside_an_object_keeps_the_actor_alive():
    box = ray.put([Counter.remote()])
    time.sleep(MOMENT)
    pid = get(get(box)[0].pid.remote())
    del box
    wait_for_exit(pid)


def test_actor_ends_when_the_holder_of_its_last_handle_dies():
    counter = Counter.remote()
    pid = get(counter.pid.remote())
    holder = Holder.remote(counter)
    del counter
    kill(get(holder.pid.remote()))
    wait_for_exit(pid)


def test_actor_returned_by_a_task_stays_usable():
    counter = get(call.remote(lambda: Counter.remote(1)))
    time.sleep(MOMENT)
    assert get(counter.add.remote()) == 2


def test_actor_ends_with_its_owner():
    owner = Counter.remote()
    child = get(owner.call.remote(lambda: Counter.options(max_restarts=-1).remote()))
    pid = get(child.pid.remote())
    ray.kill(owner)
    wait_for_exit(pid)
    assert_dead(child.add.remote())


def test_endless_call_ends_with_the_owner_long_before_a_slow_shutdown_is_cut_off(gate, runs):
    @ray.remote(num_cpus=0)
    class Slow:
        def __ray_shutdown__(self):
            gate.pass_through()
            runs.write("finished")

    get(Slow.remote().__ray_ready__.remote())
    (ending,) = gate.wait_for_arrivals()
    owner = Counter.remote()
    child = get(owner.call.remote(lambda: Counter.remote()))
    running = child.gated.remote(gate)
    (busy,) = set(gate.wait_for_arrivals(2)) - {ending}
    ray.kill(owner)
    assert_dead(running)
    wait_for_exit(busy)
    gate.open()
    wait_until(runs.read, "the shutdown has finished")


def test_detached_actor_outlives_its_handles_and_its_owner(name):
    def create():
        return ray.get(Counter.options(name=name, lifetime="detached").remote().add.remote())

    owner = Counter.remote()
    assert get(owner.call.remote(create)) == 1
    kill(get(owner.pid.remote()))
    time.sleep(MOMENT)
    assert get(ray.get_actor(name).add.remote()) == 2
    ray.kill(ray.get_actor(name))


def test_kill_fails_running_queued_and_later_calls(gate):
    counter = Counter.remote()
    running, queued = counter.gated.remote(gate), counter.add.remote()
    (pid,) = gate.wait_for_arrivals()
    ray.kill(counter)
    for ref in (running, queued, counter.add.remote()):
        assert_dead(ref, match="kill")
    wait_for_exit(pid)
    ray.kill(counter)


def test_call_made_after_kill_never_runs():
    for _ in range(5):
        counter = Counter.remote()
        get(counter.add.remote())
        ray.kill(counter)
        assert_dead(counter.add.remote())


def test_kill_fails_the_calls_of_an_actor_that_never_started():
    counter = Counter.options(resources={"unobtainable": 1}).remote()
    ref = counter.add.remote()
    ray.kill(counter)
    assert_dead(ref)


def test_borrower_can_kill():
    counter = Counter.remote()
    pid = get(counter.pid.remote())
    get(call.remote(lambda: ray.kill(counter)))
    wait_for_exit(pid)
    assert_dead(counter.add.remote())


def test_failing_constructor_fails_every_call_with_its_error():
    @ray.remote
    class Broken:
        def __init__(self):
            raise OSError("no licence file")

        def work(self):
            pass

    broken = Broken.remote()
    for _ in range(2):
        assert_dead(broken.work.remote(), match="no licence file")
    assert_dead(call.remote(lambda: ray.get(broken.work.remote())), match="no licence file")


def test_failed_constructor_argument_fails_the_calls():
    counter = Counter.remote(fail.remote(KeyError("bad input")))
    with pytest.raises(RayActorError, match="bad input"):
        get(counter.add.remote())


def test_exit_actor_ends_the_actor_for_good_and_runs_exit_handlers(gate):
    counter = Counter.options(max_restarts=-1).remote()
    counter.call.remote(lambda: atexit.register(gate.arrive) and None)
    before = counter.add.remote()
    leaving, after = counter.call.remote(ray.actor.exit_actor), counter.add.remote()
    assert get(before) == 1
    assert_dead(leaving)
    assert_dead(after)
    wait_for_exit(gate.wait_for_arrivals()[0])


def test_exit_actor_ends_a_threaded_actor():
    counter = Counter.options(max_concurrency=2).remote()
    pid = get(counter.pid.remote())
    assert_dead(counter.call.remote(ray.actor.exit_actor))
    wait_for_exit(pid)


@pytest.mark.parametrize("method", ["leave", "leave_later"])
def test_exit_actor_ends_an_async_actor(method):
    @ray.remote
    class Leaver:
        async def pid(self):
            return os.getpid()

        async def leave(self):
            await asyncio.sleep(0.05)
            ray.actor.exit_actor()

        async def leave_later(self):
            self.background = asyncio.create_task(self.leave())

    leaver = Leaver.remote()
    pid = get(leaver.pid.remote())
    getattr(leaver, method).remote()
    wait_for_exit(pid)
    assert_dead(leaver.pid.remote())


def test_terminate_ends_the_actor_after_the_calls_before_it():
    counter = Counter.remote()
    pid, total = counter.pid.remote(), counter.add.remote()
    counter.__ray_terminate__.remote()
    assert get(total) == 1
    wait_for_exit(get(pid))
    assert_dead(counter.add.remote())


@pytest.mark.parametrize("hook", ["__ray_shutdown__", "__del__"])
def test_actor_that_goes_out_of_scope_can_clean_up(gate, hook):
    tidy = ray.remote(type("Tidy", (), {hook: lambda self: gate.arrive()})).remote()
    get(tidy.__ray_ready__.remote())
    del tidy
    gate.wait_for_arrivals()


@pytest.mark.parametrize("ending", ["signal", "ray.kill"])
def test_subprocess_ends_with_its_actor(ending):
    def launch():
        return subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"]).pid

    counter = Counter.remote()
    child = get(counter.call.remote(launch))
    assert is_running(child)
    if ending == "signal":
        kill(get(counter.pid.remote()))
    else:
        ray.kill(counter)
    wait_for_exit(child)
