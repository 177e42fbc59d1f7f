"""Ray's private and legacy names."""

import pytest

import skate as ray
from skate import cloudpickle

pytestmark = pytest.mark.usefixtures("runtime")


def test_every_path_imports_under_the_alias(start_driver):
    driver = start_driver("""
        from importlib import import_module
        from importlib.util import find_spec
        from operator import attrgetter

        from skate import alias, compat

        alias.install()
        import ray
        from ray._private.services import get_node_ip_address
        from ray._raylet import ObjectRef
        from ray.data import from_pandas_refs

        for path in compat._MODULES:
            assert attrgetter(path.removeprefix("ray."))(ray) is import_module(path)
            assert find_spec(path).name == path
        assert get_node_ip_address is ray.util.get_node_ip_address and ObjectRef is ray.ObjectRef
        assert find_spec("ray._private.nothing") is None
        worker = ray._private.worker.global_worker
        assert (worker.mode, worker.connected) == (None, False)
        try:
            ray._private.worker.nothing
        except AttributeError as error:
            print(error)
    """)
    assert driver.finish().stdout.strip().endswith("does not provide ray._private.worker.nothing")


def test_worker_tells_a_driver_from_a_task():
    legacy = ray.worker  # Captured, so the module itself is pickled.

    def describe():
        worker, context = legacy.global_worker, ray.get_runtime_context()
        assert context.worker is worker
        assert worker.current_job_id.hex() == context.get_job_id()
        assert worker.worker_id.hex() == context.get_worker_id()
        return worker.mode, worker.current_task_id.is_nil(), worker.actor_id.is_nil()

    assert describe() == (ray.SCRIPT_MODE, True, True)
    assert ray.get(ray.remote(describe).remote()) == (ray.WORKER_MODE, False, True)
    assert cloudpickle.loads(cloudpickle.dumps(legacy)) is legacy


def test_state_describes_nodes_and_actors():
    node = ray.get_runtime_context().get_node_id()
    assert ray.state.total_resources_per_node() == {node: ray.cluster_resources()}
    assert ray.state.available_resources_per_node().keys() == {node}
    assert ray.state.node_ids() == [ray.state.current_node_id()]
    assert ray.state.current_node_id() in ray.cluster_resources()
    actor = ray.remote(type("Idle", (), {})).remote()
    ray.get(actor.__ray_ready__.remote())
    assert ray.state.actors(actor._actor_id.hex())["Address"]["NodeID"] == node


def test_free_leaves_a_value_that_is_still_referenced():
    ref = ray.put("kept")
    ray.internal.free([ref])
    assert ray.get(ref) == "kept"
    with pytest.raises(TypeError, match="ObjectRef"):
        ray.internal.free(["kept"])


def test_data_can_be_named_but_says_that_it_is_missing():
    assert not isinstance([], ray.data.Dataset | ray.data.dataset.Dataset)
    with pytest.raises(NotImplementedError, match=r"does not provide ray\.data\.read_csv"):
        ray.data.read_csv("table.csv")


def test_probes_for_features_get_true_answers():
    assert not ray.util.client.ray.is_connected()
    assert "label_selector" in ray._private.ray_option_utils.task_options
    assert "max_restarts" not in ray._private.ray_option_utils.task_options
