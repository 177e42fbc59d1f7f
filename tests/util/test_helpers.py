import itertools

import pytest

import skate as ray
from skate.util import as_completed, map_unordered

pytestmark = pytest.mark.usefixtures("runtime")


@ray.remote
def invert(n):
    return 1 / n


def test_a_result_is_not_held_back_by_a_slow_one(gate):
    slow = ray.remote(lambda: gate.pass_through()).remote()
    results = as_completed([slow, invert.remote(2)])
    assert next(results) == 0.5
    gate.open()
    assert list(results) == [None]


def test_an_error_is_raised_unless_references_are_asked_for():
    refs = [invert.remote(1), invert.remote(0)]
    assert set(as_completed(refs, yield_obj_refs=True)) == set(refs)
    with pytest.raises(ZeroDivisionError):
        list(as_completed(refs))


def test_each_reference_is_looked_at_a_bounded_number_of_times(monkeypatch):
    refs, lengths, wait = [ray.put(n) for n in range(5000)], [], ray.wait

    def counting_wait(refs, **options):
        lengths.append(len(refs))
        return wait(refs, **options)

    monkeypatch.setattr(ray, "wait", counting_wait)
    assert sorted(as_completed(refs)) == list(range(5000))
    assert 5000 <= sum(lengths) < 10 * 5000


def test_map_unordered_reads_its_input_only_as_results_are_taken():
    numbers = itertools.count(1)
    results = map_unordered(invert, numbers, backpressure_size=5)
    assert len(set(itertools.islice(results, 20))) == 20
    assert next(numbers) <= 26
    assert sorted(map_unordered(invert, [1, 2, 4], backpressure_size=None)) == [0.25, 0.5, 1]


@pytest.mark.parametrize("name", ["chunk_size", "num_returns", "backpressure_size", "timeout"])
def test_a_bad_argument_is_named(name):
    with pytest.raises(ValueError, match=name):
        map_unordered(invert, [1], **{name: -1})
