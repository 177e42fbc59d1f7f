"""A mistake fails at the call that made it, and the error names the culprit."""

import threading

import pytest
from samples import Counter, echo
from support import get

import skate as ray

pytestmark = pytest.mark.usefixtures("runtime")

SHARED_MISTAKES = [
    ({"num_cpu": 1}, ValueError, "num_cpu"),
    ({"num_cpus": "1"}, TypeError, "num_cpus"),
    ({"num_cpus": -1}, ValueError, "num_cpus"),
    ({"num_cpus": 0.00001}, ValueError, "num_cpus"),
    ({"num_gpus": -1}, ValueError, "num_gpus"),
    ({"num_gpus": 1.5}, ValueError, "(?i)gpu"),
    ({"memory": "1GB"}, TypeError, "memory"),
    ({"resources": ["disk"]}, TypeError, "resources"),
    ({"resources": {"CPU": 1}}, ValueError, "CPU"),
    ({"resources": {"GPU": 1}}, ValueError, "GPU"),
    ({"resources": {"disk": -1}}, ValueError, "disk"),
    ({"name": 7}, TypeError, "name"),
    ({"scheduling_strategy": 7}, TypeError, "scheduling_strategy"),
    ({"scheduling_strategy": "SCATTER"}, ValueError, "SCATTER"),
    ({"label_selector": "zone=a"}, TypeError, "label_selector"),
    ({"label_selector": {"zone": "x" * 64}}, ValueError, "x" * 64),
    ({"label_selector": {"zone": "in(a"}}, ValueError, r"in\(a"),
    ({"runtime_env": "prod"}, TypeError, "runtime_env"),
    ({"runtime_env": {"env_vars": {"PORT": 80}}}, TypeError, "env_vars"),
]
TASK_MISTAKES = [
    ({"num_returns": -1}, ValueError, "num_returns"),
    ({"num_returns": 1.5}, TypeError, "num_returns"),
    ({"num_returns": "streaming"}, ValueError, "num_returns|generator"),
    ({"max_retries": -2}, ValueError, "max_retries"),
    ({"max_retries": "3"}, TypeError, "max_retries"),
    ({"retry_exceptions": "yes"}, TypeError, "retry_exceptions"),
    ({"retry_exceptions": [int]}, (TypeError, ValueError), "retry_exceptions"),
    ({"max_restarts": 1}, ValueError, "max_restarts"),
    ({"max_concurrency": 2}, ValueError, "max_concurrency"),
]
ACTOR_MISTAKES = [
    ({"max_restarts": -2}, ValueError, "max_restarts"),
    ({"max_task_retries": -2}, ValueError, "max_task_retries"),
    ({"max_concurrency": -1}, ValueError, "max_concurrency"),
    ({"max_concurrency": "2"}, TypeError, "max_concurrency"),
    ({"lifetime": "forever"}, ValueError, "lifetime"),
    ({"name": ""}, ValueError, "name"),
    ({"get_if_exists": True}, ValueError, "get_if_exists"),
    ({"max_retries": 1}, ValueError, "max_retries"),
    ({"num_returns": 2}, ValueError, "num_returns"),
]


def short_id(value):
    return str(value)[:40] if isinstance(value, dict) else ""


def plain_function():
    pass


class PlainClass:
    pass


@pytest.mark.parametrize(
    ("options", "error", "culprit"), SHARED_MISTAKES + TASK_MISTAKES, ids=short_id
)
def test_wrong_task_option_is_named(options, error, culprit):
    with pytest.raises(error, match=culprit):
        ray.remote(**options)(plain_function).remote()
    with pytest.raises(error, match=culprit):
        echo.options(**options).remote()


@pytest.mark.parametrize(
    ("options", "error", "culprit"), SHARED_MISTAKES + ACTOR_MISTAKES, ids=short_id
)
def test_wrong_actor_option_is_named(options, error, culprit):
    with pytest.raises(error, match=culprit):
        Counter.options(**options).remote()


def test_wrong_method_option_is_named():
    with pytest.raises((TypeError, ValueError), match="num_cpus"):
        Counter.remote().add.options(num_cpus=1).remote()


def test_wrong_option_of_the_method_decorator_is_named():
    with pytest.raises((AssertionError, TypeError, ValueError), match="num_return"):
        ray.method(num_return=2)(plain_function)


def test_options_that_belong_in_the_decorator_are_refused_later():
    with pytest.raises(ValueError, match="max_calls"):
        echo.options(max_calls=1)
    with pytest.raises(ValueError, match="concurrency_groups"):
        Counter.options(concurrency_groups={"io": 1})


def test_only_functions_and_classes_can_be_remote():
    with pytest.raises(TypeError):
        ray.remote(num_cpus=1)(42)


def test_async_function_cannot_be_a_task():
    async def coroutine():
        pass

    with pytest.raises(ValueError, match="async"):
        ray.remote(coroutine).remote()


def test_direct_call_is_told_the_right_spelling():
    with pytest.raises(TypeError, match=r"echo\.remote"):
        echo(1)
    with pytest.raises(TypeError, match=r"Counter\.remote"):
        Counter()
    with pytest.raises(TypeError, match=r"add\.remote"):
        Counter.remote().add()


@pytest.mark.parametrize(
    ("args", "kwargs", "culprit"),
    [
        ((), {}, "width"),
        ((1, 2, 3), {}, "positional"),
        ((1,), {"depth": 2}, "depth"),
        ((1,), {"width": 2}, "width"),
    ],
)
def test_wrong_signature_fails_at_the_call(args, kwargs, culprit):
    @ray.remote
    def area(width, height=1):
        pass

    @ray.remote
    class Box:
        def __init__(self, width, height=1):
            pass

        def resize(self, width, height=1):
            pass

    for target in (area, Box, Box.remote(1).resize):
        with pytest.raises(TypeError, match=culprit):
            target.remote(*args, **kwargs)


def test_signature_is_still_checked_after_a_correct_call():
    area = ray.remote(lambda width, height: width * height)
    assert get(area.remote(2, height=3)) == 6
    with pytest.raises(TypeError):
        area.remote(2, depth=3)
    with pytest.raises(TypeError, match="height"):
        area.remote(2)


def test_unknown_method_is_named():
    with pytest.raises(AttributeError, match="subtract"):
        Counter.remote().subtract.remote()


def test_unpicklable_argument_fails_at_the_call():
    counter = Counter.remote()
    for submit in (echo.remote, Counter.remote, counter.add.remote, ray.put):
        with pytest.raises(TypeError, match="lock"):
            submit({"guard": threading.Lock()})
    assert get([echo.remote(1), counter.add.remote()]) == [1, 1]


def test_unpicklable_function_fails_at_the_call():
    guard = threading.Lock()

    @ray.remote
    def guarded():
        return guard.locked()

    for _ in range(2):
        with pytest.raises(TypeError, match="guarded"):
            guarded.remote()


def test_actor_class_cannot_be_subclassed():
    with pytest.raises(TypeError, match="Counter"):

        class Derived(Counter):
            pass


def test_reference_cannot_be_put():
    with pytest.raises(TypeError, match="ObjectRef"):
        ray.put(ray.put(1))


def test_get_takes_only_a_reference_or_a_list_of_them():
    ref = ray.put(1)
    for wrong in ((ref,), 7, None):
        with pytest.raises(ValueError):
            ray.get(wrong)
    with pytest.raises(TypeError):
        ray.get([ref, 7])


def test_wait_refuses_a_negative_timeout():
    with pytest.raises(ValueError, match="timeout"):
        ray.wait([ray.put(1)], timeout=-1)


def test_wait_takes_only_a_list_of_distinct_references():
    ref = ray.put(1)
    for wrong in (ref, (ref,), [ref, 7]):
        with pytest.raises(TypeError):
            ray.wait(wrong)
    with pytest.raises(ValueError):
        ray.wait([ref, ref])


@pytest.mark.parametrize("count", [-1, 0, 2])
def test_wait_refuses_a_count_that_it_cannot_return(count):
    with pytest.raises(ValueError):
        ray.wait([ray.put(1)], num_returns=count)


def test_cancel_and_kill_refuse_each_others_targets():
    with pytest.raises(TypeError):
        ray.cancel(Counter.remote())
    with pytest.raises(ValueError):
        ray.kill(echo.remote())


def test_exit_actor_is_refused_outside_an_actor():
    with pytest.raises(TypeError, match="exit_actor"):
        ray.actor.exit_actor()
