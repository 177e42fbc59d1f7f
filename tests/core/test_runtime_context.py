"""What drivers, tasks and actors can learn about themselves, and the ids that say it."""

import asyncio
import os
import pickle
import re
import uuid

import pytest
from samples import Counter, call, echo
from support import get

import skate as ray

pytestmark = pytest.mark.usefixtures("runtime")

ID_LENGTHS = {
    "ObjectRef": 56,
    "NodeID": 56,
    "WorkerID": 56,
    "TaskID": 48,
    "ActorID": 32,
    "PlacementGroupID": 36,
    "JobID": 8,
}


def ask(getter):
    return getattr(ray.get_runtime_context(), getter)()


def read(attribute):
    return getattr(ray.get_runtime_context(), attribute)


def is_hex(text, length):
    return re.fullmatch(f"[0-9a-f]{{{length}}}", text)


def test_driver_has_a_job_a_node_and_a_worker_id_but_is_no_task():
    assert is_hex(ask("get_job_id"), 8)
    assert is_hex(ask("get_node_id"), 56)
    assert is_hex(ask("get_worker_id"), 56)
    for getter in ("task_id", "task_name", "actor_id", "actor_name", "placement_group_id"):
        assert ask(f"get_{getter}") is None
    assert ray.get_gpu_ids() == []


def test_tasks_and_actors_share_the_drivers_job_node_and_namespace():
    def shared():
        return ask("get_job_id"), ask("get_node_id"), read("namespace"), read("gcs_address")

    counter = Counter.remote()
    assert get([call.remote(shared), counter.call.remote(shared)]) == [shared()] * 2


def test_default_namespace_is_a_uuid():
    uuid.UUID(read("namespace"))


def test_each_process_has_its_own_worker_id():
    ids = get(
        [call.remote(ask, "get_worker_id"), Counter.remote().call.remote(ask, "get_worker_id")]
    )
    assert len({*ids, ask("get_worker_id")}) == 3
    assert all(is_hex(each, 56) for each in ids)


def test_task_id_is_that_of_the_calls_reference():
    counter = Counter.remote()
    refs = [target.remote(ask, "get_task_id") for target in (call, counter.call) for _ in range(5)]
    ids = get(refs)
    assert ids == [ref.task_id().hex() for ref in refs]
    assert len(set(ids)) == 10
    assert all(is_hex(each, 48) for each in ids)


def test_concurrent_calls_each_see_their_own_task_id(gate):
    @ray.remote
    class Sleeper:
        async def task_id(self):
            await asyncio.sleep(0.01)
            return ask("get_task_id")

    sleeper, threaded = Sleeper.remote(), Counter.options(max_concurrency=3).remote()
    refs = [sleeper.task_id.remote() for _ in range(3)]
    refs += [threaded.call.remote(lambda: gate.pass_through() or ask("get_task_id")) for _ in "abc"]
    gate.wait_for_arrivals(3)
    gate.open()
    assert get(refs) == [ref.task_id().hex() for ref in refs]


def test_task_knows_its_name_and_its_function():
    @ray.remote
    def names():
        return ask("get_task_name"), ask("get_task_function_name")

    name, function = get(names.remote())
    assert name.endswith("names")
    assert function.startswith(f"{__name__}.")
    assert function.endswith("names")
    assert get(names.options(name="custom").remote()) == ("custom", function)


def test_actor_call_knows_its_name():
    counter = Counter.remote()
    assert get(counter.call.remote(ask, "get_task_name")) == "Counter.call"
    assert get(counter.call.remote(ask, "get_task_function_name")) == "samples.Counter.call"
    assert get(counter.call.options(name="custom").remote(ask, "get_task_name")) == "custom"


def test_task_is_no_actor():
    assert get(call.remote(ask, "get_actor_id")) is None
    with pytest.raises(RuntimeError):
        get(call.remote(read, "current_actor"))


def test_actor_knows_itself_from_its_constructor_on():
    @ray.remote
    class Aware:
        def __init__(self):
            self.known = ask("get_actor_id"), ask("get_actor_name"), read("current_actor")._actor_id

        def report(self):
            return self.known

    aware = Aware.options(name="aware").remote()
    assert get(aware.report.remote()) == (aware._actor_id.hex(), "aware", aware._actor_id)
    assert isinstance(aware._actor_id, ray.ActorID)
    assert is_hex(aware._actor_id.hex(), 32)
    assert not get(Counter.remote().call.remote(ask, "get_actor_name"))


@pytest.mark.filterwarnings("ignore")
def test_old_properties_give_id_objects():
    def pairs():
        names = ("job_id", "node_id", "task_id", "actor_id")
        return [(read(name), ask(f"get_{name}")) for name in names]

    found = get(Counter.remote().call.remote(pairs))
    assert [type(each) for each, _ in found] == [ray.JobID, ray.NodeID, ray.TaskID, ray.ActorID]
    assert all(each.hex() == text for each, text in found)


def test_temp_dir_exists():
    assert os.path.isdir(ask("get_temp_dir"))


def test_task_events_can_be_switched_off():
    assert get(echo.options(enable_task_events=False).remote(1)) == 1


def test_references_are_equal_by_identity_not_by_value():
    ref, other = ray.put(1), ray.put(1)
    (copy,) = get(echo.remote([ref]))
    assert ref == copy != other
    assert {ref: "found"}[copy] == "found"
    assert ref != ref.hex()


def test_reference_shows_its_id_and_job():
    for ref in (ray.put(1), echo.remote()):
        assert is_hex(ref.hex(), 56)
        assert ref.binary() == bytes.fromhex(ref.hex())
        assert repr(ref) == f"ObjectRef({ref.hex()})"
        assert ref.job_id().hex() == ask("get_job_id")
        assert not ref.is_nil()


def test_returns_of_one_task_differ_but_share_its_id():
    first, second = echo.options(num_returns=2).remote("ab")
    assert first != second
    assert first.task_id() == second.task_id()


def test_reference_type_can_be_subscripted():
    assert ray.ObjectRef[int]


@pytest.mark.parametrize(("name", "length"), ID_LENGTHS.items())
def test_id_is_built_from_bytes_and_compares_by_value(name, length):
    id_class = getattr(ray, name)
    raw = bytes(range(1, length // 2 + 1))
    made = id_class(raw)
    assert (made.binary(), made.hex()) == (raw, raw.hex())
    assert len({made, id_class(raw), id_class.nil()}) == 2
    assert id_class.nil().is_nil()
    assert id_class.nil().hex() == "f" * length
    with pytest.raises(ValueError):
        id_class(b"\x01")


@pytest.mark.parametrize("name", ["NodeID", "WorkerID", "ActorID", "PlacementGroupID"])
def test_random_ids_differ_and_survive_pickling(name):
    id_class = getattr(ray, name)
    made = id_class.from_random()
    assert made != id_class.from_random()
    assert pickle.loads(pickle.dumps(made)) == made
    assert made.hex() in repr(made)


def test_random_references_differ():
    assert ray.ObjectRef.from_random() != ray.ObjectRef.from_random()


def test_package_has_a_version_and_a_commit():
    assert re.match(r"\d+\.\d+", ray.__version__)
    assert isinstance(ray.__commit__, str)
