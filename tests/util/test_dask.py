import os
from operator import add

import dask
import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import skate as ray
from skate.util.dask import (
    ProgressBarCallback,
    RayDaskCallback,
    disable_dask_on_ray,
    enable_dask_on_ray,
    ray_dask_get,
    ray_dask_get_sync,
    ray_dask_persist,
)

pytestmark = pytest.mark.usefixtures("runtime")


@pytest.fixture(autouse=True)
def _scheduler():
    with enable_dask_on_ray():
        yield


def cpus():
    return ray.get_runtime_context().get_assigned_resources()["CPU"]


@pytest.mark.parametrize("get", [ray_dask_get, ray_dask_get_sync])
def test_plain_graph_gives_values_in_the_shape_of_its_keys(get):
    graph = {"a": 1, "b": (add, "a", 1), "c": "b", "d": (tuple, ["a", "c"]), "unused": (int, "?")}
    assert get(graph, "d") == (1, 2)
    assert get(graph, ["a", ["c", ["d"]], []]) == (1, (2, ((1, 2),)), ())


def test_scheduler_can_be_switched_off():
    assert dask.delayed(os.getpid)().compute() != os.getpid()
    with disable_dask_on_ray():
        assert dask.delayed(os.getpid)().compute() == os.getpid()


def test_arrays_bags_and_frames_agree_with_serial_code():
    values = np.arange(60.0).reshape(10, 6)
    blocks = da.from_array(values, chunks=(3, 4))
    assert np.array_equal((blocks.T @ blocks).compute(), values.T @ values)
    assert db.range(20, npartitions=3).map(lambda n: n * n).sum().compute() == 2470
    table = pd.DataFrame({"key": [3, 1, 2] * 10, "value": range(30)})
    shuffled = dd.from_pandas(table, npartitions=3).shuffle("key").persist()
    sums = shuffled.groupby("key").value.sum().compute()
    assert sums.to_dict() == {1: 145, 2: 155, 3: 135}


def test_error_keeps_its_type_through_dependants():
    with pytest.raises(ZeroDivisionError):
        (dask.delayed(divmod)(1, 0)[0] + 1).compute()


def test_references_in_a_graph_stand_for_their_values():
    assert dask.delayed(sum)([ray.put(1), 2], start=ray.put(4)).compute() == 7


@pytest.mark.parametrize("persist", [ray_dask_persist, dask.persist, lambda it: [it.persist()]])
def test_persist_returns_at_once_and_computes_once(persist, gate):
    def slow(block):
        gate.pass_through()
        return block + 1

    [kept] = persist(da.zeros(4, chunks=2).map_blocks(slow, meta=np.zeros(0)))
    assert {type(value) for value in kept.dask.values()} == {ray.ObjectRef}
    gate.open()
    assert (kept * 2).sum().compute() == 8
    assert kept.compute().tolist() == [1] * 4
    assert len(gate.arrivals()) == 2


def test_annotations_override_the_options_of_the_computation():
    with dask.annotate(ray_remote_args={"num_cpus": 2}):
        annotated = dask.delayed(cpus)()
    plain = dask.delayed(cpus)()
    assert dask.compute(annotated, plain, ray_remote_args={"num_cpus": 0.5}) == (2, 0.5)
    assert ray_dask_get(annotated.dask, annotated.key) == 2
    with pytest.raises(ValueError, match="ray_remote_args"):
        plain.compute(resources={"GPU": 1})


def test_hooks_run_in_order_and_only_inside_their_block(runs):
    seen = []
    callback = RayDaskCallback(
        ray_presubmit=lambda task, key, deps: 10 if key == "a" else None,
        ray_postsubmit=lambda task, key, deps, ref: seen.append((key, list(deps))),
        ray_pretask=lambda key, arguments: f"before {key}",
        ray_posttask=lambda key, result, state: runs.write(f"{state}: {result}"),
        ray_postsubmit_all=lambda refs, graph: seen.append(sorted(graph)),
        ray_finish=seen.append,
        start=lambda graph: seen.append("start"),
    )
    graph = {"a": (int, "1"), "b": (add, "a", 1)}
    with callback:
        assert ray_dask_get(graph, "b") == 11
    assert ray_dask_get(graph, "b") == 2
    assert seen == ["start", ("b", ["a"]), ["a", "b"], 11]
    assert runs.read() == ["before b: 11"]


def test_progress_bar_counts_finished_tasks(capsys):
    with ProgressBarCallback():
        ray_dask_get({"a": (int, "1"), "b": (add, "a", 1)}, "b")
    assert capsys.readouterr().err.endswith("2/2 tasks\n")
