"""Large values move between nodes once each, whole, whatever happens to their source."""

import os
import signal

import numpy as np
import pytest
from drills import Counter, array, crash, make, on, stored, summary, wait_until_stored
from support import MIB, get, stays_pending, wait_until

import skate as ray

SMALL_STORE = {"num_cpus": 1, "object_store_memory": 80 * MIB}


def test_many_readers_on_a_node_share_one_copy_which_needs_its_source_no_more(start_cluster):
    cluster = start_cluster(1, 1, 4)
    head, source, reader = cluster.nodes
    actor = on(reader, Counter).remote()
    ref = on(source, make).remote(7, 32)
    assert get([on(reader, summary).remote(ref) for _ in range(12)]) == [(7, 7)] * 12
    wait_until_stored(cluster.nodes, [0, 32, 32])
    os.kill(source.pid, signal.SIGSTOP)
    assert get(actor.run.remote(np.max, ref)) == 7
    os.kill(source.pid, signal.SIGCONT)
    assert stored(head) == 0


def test_broadcast_reaches_every_node_undamaged(start_cluster):
    cluster = start_cluster(1, 1, 1, 1, 1)
    values = np.random.default_rng(0).integers(0, 256, 24 * MIB + 13, np.uint8)
    ref, same = ray.put(values), ray.remote(lambda values: values[::-1].copy())
    for echo in [on(node, same).remote(ref) for node in cluster.nodes[1:]]:
        assert np.array_equal(get(echo)[::-1], values)
    del ref, echo
    wait_until_stored(cluster.nodes, [0] * 5)


def test_copies_go_into_a_full_store_and_come_from_spilled_files(start_cluster):
    cluster = start_cluster(SMALL_STORE, SMALL_STORE)
    refs = [on(cluster.nodes[1], make).remote(n, 20) for n in range(8)]
    refs.append(on(cluster.nodes[1], make).remote(8, 100))
    assert [(v.min(), v.max()) for v in get(refs)] == [(n, n) for n in range(9)]
    del refs
    wait_until_stored(cluster.nodes, [0, 0])


@pytest.mark.parametrize("victim", ["source", "reader"])
def test_either_end_may_be_killed_during_a_copy(start_cluster, victim):
    roomy = {"num_cpus": 1, "object_store_memory": 300 * MIB}
    cluster = start_cluster(roomy, roomy, roomy)
    head, source, reader = cluster.nodes
    ref = on(source, make, True).remote(9, 200)
    ray.wait([ref], fetch_local=False)
    result = on(reader, summary, True).remote(ref)
    # The copy has begun once its room is taken. A quick machine may finish it first.
    wait_until(lambda: stored(reader), "the copy begins")
    crash(cluster, source if victim == "source" else reader)
    assert get([result, on(head, summary).remote(ref)]) == [(9, 9)] * 2


def test_get_times_out_while_the_source_is_stalled_and_succeeds_later(start_cluster):
    source = start_cluster(1, 1).nodes[1]
    ref = on(source, make).remote(2, 8)
    ray.wait([ref], fetch_local=False)
    os.kill(source.pid, signal.SIGSTOP)
    with pytest.raises(ray.exceptions.GetTimeoutError):
        ray.get(ref, timeout=0.2)
    assert stays_pending(reading := on(ray.nodes()[0]["NodeID"], summary).remote(ref))
    os.kill(source.pid, signal.SIGCONT)
    assert get(reading) == (2, 2)
    assert np.array_equal(get(ref), array(2, 8))
