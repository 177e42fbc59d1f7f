import threading

import pytest

import skate as ray
from skate.util import accelerators, debug, inspect_serializability, log_once
from skate.util.annotations import Deprecated, DeveloperAPI, PublicAPI, RayDeprecationWarning

LOCK = threading.Lock()


def holders():
    lock = LOCK

    class Holder:
        def __init__(self, item):
            self.item = item
            self.itself = self

    class User:
        def use(self):
            return lock

    return [
        (lambda: lock, ("lock",)),
        (lambda: [LOCK for _ in "a"], ("LOCK",)),
        (ray.remote(lambda guard=lock: 0), ("guard",)),
        (ray.remote(User), ("use", "lock")),
        (Holder({"a": [1, lock], "b": [[lock]]}), ("item", "['a']", "[1]")),
        (lock, ()),
    ]


@pytest.mark.parametrize(("value", "path"), holders())
def test_the_unpicklable_part_is_found(value, path, capsys):
    ok, failures = inspect_serializability(value, name="it", depth=4)
    assert not ok
    assert [(failure.obj, failure.path) for failure in failures] == [(LOCK, ("it", *path))]
    assert " -> ".join(("it", *path)) in capsys.readouterr().out


def test_the_search_ends_at_its_depth_or_at_once():
    assert inspect_serializability(lambda: 1) == (True, set())
    _, (failure,) = inspect_serializability([[LOCK]], depth=1)
    assert failure.obj == [LOCK]


def test_a_class_with_a_registered_serializer_is_no_culprit():
    ray.util.register_serializer(type(LOCK), serializer=id, deserializer=int)
    try:
        assert inspect_serializability([LOCK]) == (True, set())
    finally:
        ray.util.deregister_serializer(type(LOCK))


def test_log_once_is_true_once_for_each_key_or_period(monkeypatch):
    for name, value in {"_logged": {}, "_periodic": False, "_disabled": False}.items():
        monkeypatch.setattr(debug, name, value)
    monkeypatch.setattr(debug, "_PERIOD_SECONDS", -1)
    assert [log_once(key) for key in "aaba"] == [True, False, True, False]
    debug.reset_log_once("a")
    assert [log_once(key) for key in "ab"] == [True, False]
    ray.util.enable_periodic_logging()
    assert log_once("a")
    ray.util.disable_log_once_globally()
    assert not log_once("c")


@pytest.mark.parametrize(
    ("decorator", "word"),
    [(PublicAPI(stability="beta"), "beta"), (DeveloperAPI, "Developer"), (Deprecated, "DEPREC")],
)
def test_an_annotation_adds_to_the_docstring_only(decorator, word):
    def function():
        """Its own."""

    assert decorator(function) is function
    assert function.__doc__.startswith("Its own.") and word in function.__doc__


def test_a_deprecated_thing_can_warn_when_used():
    deprecated = Deprecated(message="Use new.", warning=True)

    @deprecated
    class Old:
        method = deprecated(lambda self: 1)
        value = deprecated(property(lambda self: 2))

    with pytest.warns(RayDeprecationWarning, match="Use new") as caught:
        old = Old()
        assert (old.method(), old.value) == (1, 2)
    assert [warning.filename for warning in caught] == [__file__] * 3


def test_accelerators_have_the_names_that_nodes_report():
    assert (accelerators.NVIDIA_TESLA_V100, accelerators.NVIDIA_H100) == ("V100", "H100")
