"""A store that an earlier skate wrote keeps opening whole. Never write the sample anew."""

import shutil
from pathlib import Path

import pytest
from simulation.samples import amounts, new_job

from skate.control.control import Control
from skate.control.storage import open_storage
from skate.wire import control_messages as c
from skate.wire.packets import PROCESS_BITS, ids_of

DRIVER = 1 << PROCESS_BITS | 1
LIVING_ACTOR, DEAD_ACTOR = ids_of(DRIVER)[2:4]


@pytest.fixture
def control(tmp_path):
    sample = Path(__file__).parents[1] / "data" / "control-format-1.db"
    storage = open_storage(str(shutil.copy(sample, tmp_path)))
    yield Control(storage.load())
    storage.close()


def ask(control, request):
    control.handle(-1, request)
    ((_, answer),) = control.finish_turn()[1]
    return answer


def test_nodes_come_back_with_what_is_placed_on_them(control):
    nodes = ask(control, c.GetLoad(1)).nodes
    assert [(n.info.id, n.info.ip, n.info.labels, n.info.death) for n in nodes] == [
        ("node1", "10.0.0.1", {"zone": "b"}, ""),
        ("node2", "10.0.0.2", {"zone": "a"}, ""),
        ("node3", "10.0.0.3", {"zone": "b"}, "was stopped"),
    ]
    assert [node.free.get("CPU") for node in nodes] == [10_000, 20_000, None]


def test_jobs_come_back_and_their_ids_are_not_used_again(control):
    assert list(control.jobs.running) == [1, 2]
    job = control.jobs.running[1]
    assert (job.namespace, job.sys_path, job.cwd, job.driver) == ("shop", ["lib"], "app", DRIVER)
    assert job.env.env_vars == (("MODE", "live"),)
    assert ask(control, c.StartJob(1, new_job(DRIVER + 1), 1)).job == 3


def test_a_detached_actor_comes_back_with_its_name_recipe_and_restarts(control):
    assert ask(control, c.FindActor(1, "ledger", "shop")).actor == LIVING_ACTOR
    spec, life = (actor := control.actors.living[LIVING_ACTOR]).spec, actor.life
    assert (spec.detached, spec.code, spec.args) == (True, b"code", b"arguments")
    assert (spec.shape.resources, spec.max_restarts) == (amounts(CPU=1), 3)
    assert (life.node, life.restarts, life.incarnation, life.constructed) == (1, 1, 1, True)


def test_a_dead_actor_keeps_its_cause(control):
    assert "killed by `kill`" in ask(control, c.WatchActor(DEAD_ACTOR)).error.error


def test_groups_come_back_on_their_nodes(control):
    created, removed = ask(control, c.FindGroups(1)).groups
    assert (created.state, created.nodes, removed.state) == ("CREATED", {0: 2, 1: 1}, "REMOVED")
    spec = created.spec
    assert (spec.name, spec.strategy, spec.detached) == ("pair", "STRICT_SPREAD", True)
    assert (spec.bundles, spec.selectors) == ([amounts(CPU=2)] * 2, [(("zone", "a"),), ()])


def test_keys_and_values_come_back(control):
    assert ask(control, c.KvGet(1, b"space", b"key")).value == b"value"
