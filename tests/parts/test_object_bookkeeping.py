"""The allocator, the directory and the store, against plain models and with no processes."""

import os
import random
from collections import Counter

import pytest

from skate.objects.allocator import Allocator
from skate.objects.directory import Directory
from skate.objects.store import Store
from skate.system import PAGE_SIZE
from skate.wire.packets import COUNTER_BITS, Packed


@pytest.mark.parametrize("seed", range(10))
def test_ranges_never_overlap_and_merge_again(seed):
    rng, allocator, taken = random.Random(seed), Allocator(64 * PAGE_SIZE), {}
    for _ in range(500):
        size = rng.randrange(1, 9 * PAGE_SIZE)
        if taken and rng.random() < 0.45:
            offset = rng.choice(sorted(taken))
            allocator.give_back(offset, taken.pop(offset))
        elif (offset := allocator.take(size)) is not None:
            assert offset + size <= allocator.capacity
            assert all(offset + size <= other or other + n <= offset for other, n in taken.items())
            taken[offset] = size
    for offset, size in taken.items():
        allocator.give_back(offset, size)
    assert allocator.holes == [(0, allocator.capacity)]
    assert allocator.free_bytes == allocator.capacity


@pytest.mark.parametrize("seed", range(10))
def test_exactly_the_reachable_objects_live(seed):
    rng, freed = random.Random(seed), []
    directory = Directory(lambda id, _: freed.append(id))
    holds, children = {holder: Counter() for holder in range(4)}, {}
    for id in range(1, 400):
        holder, living = rng.randrange(4), sorted(directory.entries)
        action = rng.random()
        if action < 0.35 or not living:
            children[id] = tuple(rng.sample(living, min(len(living), rng.randrange(3))))
            directory.share(holder, [(id, Packed(b"", refs=children[id]))])
            holds[holder][id] += 1
        elif action < 0.55:
            directory.hold(holder, [chosen := rng.choice(living)])
            holds[holder][chosen] += 1
        elif action < 0.97:
            directory.drop(holder, [chosen := rng.choice(living)])
            holds[holder] -= Counter([chosen])
        else:
            directory.forget(holder)
            holds[holder].clear()
        reachable, frontier = set(), [id for held in holds.values() for id in held]
        while frontier:
            if (found := frontier.pop()) not in reachable:
                reachable.add(found)
                frontier += children[found]
        assert set(directory.entries) == reachable
    assert sorted(freed) == sorted(set(children) - reachable)


def test_only_an_unfinished_object_fails_with_its_maker():
    directory, seen = Directory(lambda *_: None), {}
    finished, unfinished = (7 << COUNTER_BITS) + 1, (7 << COUNTER_BITS) + 2
    directory.share(7, [(finished, b"value"), (unfinished, None)])
    directory.hold(8, [finished, unfinished])
    for id in (finished, unfinished):
        directory.when_ready(id, seen.__setitem__)
    directory.forget(7, {7}, "was killed")
    assert seen[finished] == b"value"
    assert "was killed" in seen[unfinished].error


def settle(store):
    while store.jobs:
        store.step()


@pytest.mark.parametrize("seed", range(10))
def test_blocks_keep_their_bytes_through_spills_and_restores(seed, tmp_path):
    rng, store = random.Random(seed), Store(16 * PAGE_SIZE, str(tmp_path / "spill"))
    contents, pinned, places = {}, {}, []

    def read(place, size):
        if isinstance(place, int):
            return os.pread(store.fd, size, place)
        with open(place, "rb") as file:
            return file.read()

    for id in range(1, 200):
        if rng.random() < 0.4 or not contents:
            contents[id] = rng.randbytes(rng.randrange(1, 20 * PAGE_SIZE))
            store.allocate(1, id, len(contents[id]), lambda place, _: places.append(place))
            settle(store)
            if isinstance(place := places.pop(), int):
                os.pwrite(store.fd, contents[id], place)
            else:
                with open(place, "wb") as file:
                    file.write(contents[id])
            pinned[id] = place
        elif (chosen := rng.choice(sorted(contents))) not in pinned:
            store.pin(1, [chosen], places.extend)
            settle(store)
            pinned[chosen] = places.pop()
        for block, place in list(pinned.items()):
            assert read(place, len(contents[block])) == contents[block]
            if rng.random() < 0.5:
                store.unpin(1, [block])
                del pinned[block]
    for id in contents:
        store.free(id)
    store.forget_client(1)
    assert store.allocator.free_bytes == store.allocator.capacity
    assert not os.listdir(tmp_path / "spill")
    os.close(store.fd)
