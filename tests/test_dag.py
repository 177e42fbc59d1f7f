import asyncio
import dataclasses
import threading
import types

import numpy as np
import pytest
from support import get

import skate as ray
from skate.dag import ClassMethodNode, ClassNode, FunctionNode, InputNode, MultiOutputNode
from skate.exceptions import ActorDiedError

pytestmark = pytest.mark.usefixtures("runtime")


@ray.remote
def add(a, b=0):
    return a + b


@ray.remote
class Log:
    def __init__(self, *entries):
        self.entries = list(entries)

    def append(self, entry):
        self.entries.append(entry)
        return self.entries

    @ray.method(num_returns=2)
    def split(self, n):
        return divmod(n, 10)


def test_a_shared_node_runs_once_in_each_execution(runs):
    shared = ray.remote(lambda: runs.write()).bind()
    graph = add.bind(add.bind(shared, 10), b=shared)
    assert runs.read() == []
    assert [get(graph.execute()), get(graph.execute())] == [12, 14]


def test_nodes_inside_containers_and_objects_become_references():
    @dataclasses.dataclass
    class Box:
        item: object

    @ray.remote
    def total(parts):
        boxed, (array, ref) = parts["box"].item, parts["rest"]
        return sum(ray.get([*parts["list"], boxed, ref])) + array.sum()

    one = add.bind(1)
    parts = {"list": [one, add.bind(2)], "box": Box(one), "rest": (np.arange(5), ray.put(100))}
    assert get(total.bind(parts).execute()) == 114
    assert parts["list"][0] is one


def test_an_argument_may_need_a_registered_serializer():
    lock = threading.Lock()
    ray.util.register_serializer(type(lock), serializer=lambda _: "7", deserializer=int)
    try:
        first = ray.remote(lambda items: items[0])
        assert get(first.bind([lock, add.bind(1)]).execute()) == 7
    finally:
        ray.util.deregister_serializer(type(lock))


def test_a_deep_graph_with_many_paths_is_visited_once():
    node = add.bind(1)
    for _ in range(3000):
        node = add.bind(node, node)
    assert get(node.execute()) == 2**3000


@pytest.mark.parametrize(
    ("pick", "args", "kwargs"),
    [
        (lambda i: (i, 2), (1,), {}),
        (lambda i: (i[0], i[1]), (1, 2), {}),
        (lambda i: (i[0], i[1]), ([1, 2],), {}),
        (lambda i: (i[0], i.y), (1,), {"y": 2}),
        (lambda i: (i["x"], i["y"]), ({"x": 1, "y": 2},), {}),
        (lambda i: (i.x, i.y), (types.SimpleNamespace(x=1, y=2),), {}),
    ],
)
def test_the_input_is_picked_by_position_key_or_attribute(pick, args, kwargs):
    with InputNode() as given:
        graph = add.bind(*pick(given))
    assert get(graph.execute(*args, **kwargs)) == 3
    assert get(graph.experimental_compile().execute(*args, **kwargs)) == 3


def test_a_class_node_is_a_new_actor_that_gets_every_earlier_call():
    log = Log.bind(add.bind(1))
    log.append.bind(2)
    last = log.append.options(name="last").bind(3)
    assert get([last.execute(), last.execute()]) == [[1, 2, 3], [1, 2, 3]]
    use = ray.remote(lambda actor: ray.get(actor.append.remote(4)))
    assert get(use.bind(log).execute()) == [1, 4]


def test_a_handle_keeps_its_state_and_gives_a_node_for_each_result():
    log = Log.remote()
    with InputNode() as given:
        tens, ones = log.split.bind(given)
        graph = MultiOutputNode([tens, log.append.bind(ones)])
    assert get(graph.execute(42)) == [4, [2]]
    assert get(graph.execute(57)) == [5, [2, 7]]


def test_nodes_tell_what_was_bound():
    node = add.options(num_cpus=0.5).bind(1, b=2)
    assert isinstance(node, FunctionNode)
    assert (node.get_args(), node.get_kwargs()) == ((1,), {"b": 2})
    assert node.get_options() == {"num_cpus": 0.5}
    log = Log.options(max_restarts=1).bind()
    assert isinstance(log, ClassNode) and log.get_options() == {"max_restarts": 1}
    assert isinstance(log.append.bind(1), ClassMethodNode)
    local = add.bind(node, node).apply_recursive(lambda n: n._body(*n.get_args(), **n.get_kwargs()))
    assert local == 6


def test_a_graph_can_be_sent_to_a_task():
    with InputNode() as given:
        graph = Log.bind().append.bind(add.bind(given.x, 1))
    assert get(ray.remote(lambda graph: ray.get(graph.execute(x=1))).remote(graph)) == [2]


def test_a_compiled_graph_calls_in_the_order_of_binding_until_torn_down():
    log = Log.remote()
    with InputNode() as given:
        first, second = log.append.bind(given[0]), log.append.bind("b")
    compiled = MultiOutputNode([second, first]).experimental_compile(_submit_timeout=1)
    assert get(compiled.execute("aa")) == [["aa", "b"], ["aa"]]
    compiled.teardown(kill_actors=True)
    with pytest.raises(RuntimeError, match="torn down"):
        compiled.execute("a")
    with pytest.raises(ActorDiedError):
        get(log.append.remote(1))


def test_a_compiled_graph_can_be_awaited_and_survives_an_error():
    with InputNode() as given:
        compiled = add.bind(add.bind(given, 1), 1).experimental_compile(enable_asyncio=True)

    async def run(value):
        return await (await compiled.execute_async(value))

    with pytest.raises(TypeError, match="concatenate"):
        asyncio.run(run("a"))
    assert asyncio.run(run(1)) == 3


def cyclic():
    items = []
    items.append(add.bind(items))
    return items[0]


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: add.bind(InputNode(), InputNode()).execute(1), ValueError, "2 InputNodes"),
        (lambda: add.bind(InputNode()[2]).execute(1, 2), IndexError, "input 2"),
        (lambda: add.bind([threading.Lock()]).execute(), TypeError, "Cannot pickle the list"),
        (lambda: add.bind(1).remote(), AttributeError, "execute"),
        (lambda: add.bind(1).experimental_compile(fast=True), TypeError, "fast"),
        (lambda: Log.bind([InputNode()]), ValueError, "constructor of Log"),
        (lambda: Log.bind().missing, AttributeError, "missing"),
        (lambda: MultiOutputNode(add.bind(1)), ValueError, "list of nodes"),
        (lambda: add.bind(*InputNode()), TypeError, "no length"),
        (lambda: cyclic().execute(), ValueError, "cycle"),
    ],
)
def test_mistakes_are_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()
