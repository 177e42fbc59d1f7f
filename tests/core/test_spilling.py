"""A full store moves values to disk and brings them back."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from samples import Holder, call
from support import MIB, files_under, get, wait_all, wait_until

import skate as ray

STORE = 80 * MIB
SIZE = 10 * MIB
OVERFLOW = range(12)


@pytest.fixture
def spill(start_runtime, tmp_path):
    """The spill folder of a runtime with a small store."""
    folder = tmp_path / "spill"
    folder.mkdir()
    start_runtime(object_store_memory=STORE, object_spilling_directory=str(folder))
    return folder


def block(fill, size=SIZE):
    return np.full(size, fill, np.uint8)


def fill_of(array):
    (fill,) = {int(array.min()), int(array.max())}
    return fill


def bytes_under(folder):
    return sum(file.stat().st_size for file in files_under(folder))


def test_overflow_goes_to_disk_and_comes_back_intact(spill):
    refs = [ray.put(block(n)) for n in OVERFLOW]
    assert bytes_under(spill) >= len(refs) * SIZE - STORE
    for _ in range(2):
        assert [fill_of(get(ref)) for ref in refs] == list(OVERFLOW)
    assert not get(refs[0]).flags.writeable


def test_task_results_spill_and_are_restored_as_arguments(spill):
    refs = [call.remote(block, n) for n in OVERFLOW]
    for ref in refs:
        wait_all([ref])
    assert files_under(spill)
    assert get([call.remote(fill_of, ref) for ref in refs]) == list(OVERFLOW)


def test_spill_files_go_with_their_references(spill):
    refs = [ray.put(block(n)) for n in OVERFLOW]
    assert files_under(spill)
    del refs
    wait_until(lambda: not files_under(spill), "the spill files are deleted")


def test_spill_files_go_at_shutdown_and_other_files_stay(spill):
    (spill / "notes.txt").write_text("the user's own")
    _kept = [ray.put(block(n)) for n in OVERFLOW]
    ray.shutdown()
    assert files_under(spill) == [spill / "notes.txt"]


def test_loop_that_drops_its_values_never_spills(spill):
    for n in range(30):
        argument = ray.put(block(n)) if n % 2 else block(n)
        assert fill_of(get(call.remote(np.copy, argument))) == n
        assert not files_under(spill), f"spilled at step {n}"


def test_value_larger_than_the_store_can_be_put_and_returned(spill):
    for ref in (ray.put(block(3, STORE + SIZE)), call.remote(block, 3, STORE + SIZE)):
        assert fill_of(get(ref)) == get(call.remote(fill_of, ref)) == 3


def test_put_succeeds_when_the_whole_store_is_in_use(spill):
    arrays = [get(ray.put(block(n))) for n in OVERFLOW]
    assert list(map(fill_of, arrays)) == list(OVERFLOW)


def test_get_and_arguments_can_need_more_than_the_store_at_once(spill):
    refs = [ray.put(block(n)) for n in OVERFLOW]
    assert get(call.remote(lambda *arrays: list(map(fill_of, arrays)), *refs)) == list(OVERFLOW)
    assert list(map(fill_of, get(refs))) == list(OVERFLOW)


def test_arrays_in_use_are_untouched_by_spilling(spill):
    ref = ray.put(block(200))
    array = get(ref)
    holder = Holder.remote(ray.put(block(201)))
    get(holder.pid.remote())
    others = [ray.put(block(n)) for n in OVERFLOW]
    assert [fill_of(get(other)) for other in others] == list(OVERFLOW)
    assert (fill_of(array), get(holder.apply.remote(fill_of))) == (200, 201)


def test_spilled_object_keeps_the_values_that_it_refers_to(spill):
    outer = ray.put([block(0), ray.put("small"), ray.put(block(9))])
    _crowd = [ray.put(block(n)) for n in OVERFLOW]
    small, large = get(get(outer)[1:])
    assert (small, fill_of(large)) == ("small", 9)


def test_threads_can_spill_and_restore_at_once(spill):
    def work(fill):
        refs = [ray.put(block(fill, size * MIB)) for size in (3, 11, 6, 9)]
        return {fill_of(get(ref)) for ref in refs * 2}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(8))) == [{n} for n in range(8)]
