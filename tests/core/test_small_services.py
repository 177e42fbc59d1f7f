"""The key-value store, custom serializers, objects' locations, and ids that never run out."""

import collections
import itertools
import threading

import numpy as np
import pytest
from samples import call
from support import get

import skate as ray
from skate.experimental import get_object_locations
from skate.experimental import internal_kv as kv
from skate.runtime import current
from skate.wire.packets import COUNTER_BITS, maker_of

pytestmark = pytest.mark.usefixtures("runtime")


def test_keys_are_shared_and_namespaces_are_apart():
    assert kv._internal_kv_put("a/1", "one") is False
    assert kv._internal_kv_put(b"a/1", b"other", overwrite=False) is True
    kv._internal_kv_put("a/2", b"")
    kv._internal_kv_put("a/1", "apart", namespace="space")
    assert get(call.remote(kv._internal_kv_get, "a/1")) == b"one"
    assert kv._internal_kv_list("a/") == [b"a/1", b"a/2"]
    assert kv._internal_kv_exists("a/2") and not kv._internal_kv_exists("a/")
    assert kv._internal_kv_del("a/", del_by_prefix=True) == 2
    assert kv._internal_kv_get("a/1") is None
    assert kv._internal_kv_get("a/1", namespace=b"space") == b"apart"
    with pytest.raises(TypeError, match="int"):
        kv._internal_kv_put("n", 1)


def test_registered_serializer_applies_until_it_is_removed():
    class Guarded:
        def __init__(self, value):
            self.value, self.lock = value, threading.Lock()

    ray.util.register_serializer(Guarded, serializer=lambda g: g.value, deserializer=Guarded)
    assert get(call.remote(lambda items: items[0].value, [Guarded(5)])) == 5
    ray.util.deregister_serializer(Guarded)
    with pytest.raises(TypeError, match="lock"):
        ray.put(Guarded(5))


def test_large_object_is_located_on_its_node():
    small, large = ray.put(1), ray.put(np.zeros(10**6, np.uint8))
    locations = get_object_locations([small, large])
    assert locations[small]["node_ids"] == []
    assert locations[large]["node_ids"] == [ray.get_runtime_context().get_node_id()]
    assert 10**6 <= locations[large]["object_size"] < 10**6 + 1000


def test_process_that_uses_up_its_ids_goes_on():
    before = ray.put(np.ones(10**5))
    collections.deque(itertools.islice(iter(current.core.next_id, 0), 1 << COUNTER_BITS), 0)
    after = call.remote(lambda refs: get(refs[0]) + 1, [before])
    assert maker_of(after._id) != maker_of(before._id)
    assert get(call.remote(lambda refs: get(refs[0]).sum(), [after])) == 2 * 10**5
    assert ray.cluster_resources()["CPU"] == 4
