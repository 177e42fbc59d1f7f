import os

import pytest
from support import MOMENT, get

import skate as ray
from skate.exceptions import ActorDiedError
from skate.util import ActorPool

pytestmark = pytest.mark.usefixtures("runtime")


@ray.remote
class Worker:
    def run(self, job):
        return job() if callable(job) else 2 * job

    @ray.method(num_returns=2)
    def pair(self, value):
        return value, -value


def run(actor, job):
    return actor.run.remote(job)


def pool_of(size):
    return ActorPool([Worker.remote() for _ in range(size)])


def test_maps_give_every_result():
    pool = pool_of(3)
    doubles = list(range(0, 400, 2))
    assert list(pool.map(run, iter(range(200)))) == doubles
    assert sorted(pool.map_unordered(run, range(200))) == doubles
    assert list(pool.map(run, [])) == []
    with pytest.raises(StopIteration):
        pool.get_next()
    with pytest.raises(StopIteration):
        pool.get_next_unordered()


@pytest.mark.parametrize("method", ["map", "map_unordered"])
def test_map_drops_results_that_were_not_taken(method):
    pool = pool_of(1)
    next(pool.map(run, range(5)))
    assert list(getattr(pool, method)(run, [10])) == [20]


def test_unordered_result_overtakes_a_slow_call(gate):
    pool = pool_of(2)
    for job in [gate.pass_through, 1, 2]:
        pool.submit(run, job)
    assert [pool.get_next_unordered(), pool.get_next_unordered()] == [2, 4]
    gate.open()
    assert pool.get_next() is None
    assert not pool.has_next()


@pytest.mark.parametrize("method", ["get_next", "get_next_unordered"])
def test_timeout_keeps_the_result_unless_told_to_drop_it(method, gate):
    pool = pool_of(1)
    take = getattr(pool, method)
    pool.submit(run, gate.pass_through)
    pool.submit(run, 4)
    with pytest.raises(TimeoutError):
        take(timeout=MOMENT)
    with pytest.raises(TimeoutError, match="ignored"):
        take(timeout=0, ignore_if_timedout=True)
    with pytest.raises(TimeoutError):
        take(timeout=0)
    gate.open()
    assert take() == 8
    assert not pool.has_next()


@pytest.mark.parametrize("method", ["map", "map_unordered"])
def test_call_may_return_several_references(method):
    results = getattr(pool_of(1), method)(lambda actor, value: actor.pair.remote(value), [1, 2])
    assert list(results) == [[1, -1], [2, -2]]


def test_actor_stays_after_an_error_in_its_call_or_in_the_function():
    pool = pool_of(1)
    with pytest.raises(KeyError):
        pool.submit(lambda actor, value: {}[value], 1)
    pool.submit(run, lambda: 1 / 0)
    pool.submit(run, 3)
    with pytest.raises(ZeroDivisionError):
        pool.get_next()
    assert pool.get_next() == 6


def test_dead_actor_leaves_and_its_backlog_waits_for_another():
    pool = pool_of(1)
    pool.submit(run, lambda: os._exit(1))
    pool.submit(run, 3)
    with pytest.raises(ActorDiedError):
        pool.get_next()
    assert pool.pop_idle() is None
    pool.push(Worker.remote())
    assert pool.get_next() == 6


def test_idle_actor_can_be_taken_out_and_put_back():
    actor = Worker.remote()
    pool = ActorPool([actor])
    with pytest.raises(ValueError, match="already belongs"):
        pool.push(actor)
    pool.submit(run, 1)
    with pytest.raises(ValueError, match="already belongs"):
        pool.push(actor)
    assert (pool.has_free(), pool.pop_idle()) == (False, None)
    assert pool.get_next() == 2
    assert get(run(pool.pop_idle(), 5)) == 10
    assert not pool.has_free()
    pool.push(actor)
    assert pool.has_free()
