import asyncio
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from serve_support import (
    Traffic,
    controller,
    fetch,
    pid_of,
    pids,
    status_of,
    wait_for_replicas,
)
from support import MOMENT, PATIENCE, is_running, kill, wait_until

import skate as ray
from skate import serve
from skate.serve.client import apply_config
from skate.serve.schema import parse_config

pytestmark = pytest.mark.usefixtures("http")


@serve.deployment(max_constructor_retry_count=2)
class Says:
    def __init__(self, word):
        self.word = word or 1 / 0

    def reconfigure(self, config):
        self.word = config
        if config == "bad":
            raise KeyError("no such setting")

    async def __call__(self):
        return self.word


says = Says.bind("unset")


def declare(**options):
    app = {"import_path": f"{__name__}:says", "deployments": [{"name": "Says", **options}]}
    apply_config(parse_config({"applications": [app]}, "test"), wait=True)


def test_updates_drop_nothing_and_a_broken_one_leaves_the_old_serving(port):
    serve.run(Says.options(num_replicas=2).bind("one"))
    with Traffic(port) as traffic:
        serve.run(Says.options(num_replicas=2).bind("two"))
        assert fetch(port) == (200, "two")
        serving = pids("Says")
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            serve.run(Says.options(num_replicas=2).bind(None))
        status = status_of("Says")
        assert status.status == "DEPLOY_FAILED" and "1 / 0" in status.message
        assert pids("Says") == serving
        serve.run(Says.options(name="Renamed").bind("three"))
    assert set(traffic.answers) == {"one", "two", "three"}
    assert list(serve.status().applications["default"].deployments) == ["Renamed"]


def test_a_new_config_or_count_restarts_nothing_and_a_bad_config_is_undone(port):
    declare(num_replicas=2, user_config="one")
    serving = pids("Says")
    with Traffic(port) as traffic:
        declare(num_replicas=2, user_config="two")
        with pytest.raises(RuntimeError, match="no such setting"):
            declare(num_replicas=2, user_config="bad")
        assert pids("Says") == serving
        declare(num_replicas=3, user_config="two")
        assert pids("Says") > serving
        declare(num_replicas=1, user_config="two")
        with pytest.raises(ValueError, match="`deployments` names 'Other'"):
            declare(name="Other")
    assert set(traffic.answers) == {"one", "two"}
    assert pids("Says") < serving


def test_requests_queued_for_one_ingress_go_to_the_next(port, gate):
    @serve.deployment(max_ongoing_requests=1)
    def first():
        gate.pass_through()
        return "first"

    serve.run(first.bind())
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(fetch, port) for _ in range(3)]
        gate.wait_for_arrivals()
        serve.run_many([serve.RunTarget(Says.bind("next"))], wait_for_applications_running=False)
        wait_until(lambda: sum(call.done() for call in calls) == 2, "the queued are answered")
        gate.open()
    assert sorted(call.result() for call in calls) == [(200, "first"), (200, "next"), (200, "next")]


def test_the_long_poll_carries_no_setting_and_a_router_asks_for_its_limit():
    def published():
        return ray.get(controller().watch.remote(("default", "Says"), None))[1]

    declare(user_config="one")
    (member,), version, failure = published()
    assert member._fields == ("id", "actor", "capacity") and not failure
    declare(user_config="secret", max_queued_requests=77)
    assert published()._replace(version=version) == ((member,), version, "")
    assert published().version != version
    assert ray.get(controller().queue_limit.remote(("default", "Says"))).size == 77


def test_with_no_room_a_replica_is_replaced_in_place_and_requests_wait(port, gate):
    @serve.deployment(ray_actor_options={"resources": {"slot": 1}}, max_constructor_retry_count=1)
    class Only:
        def __init__(self, word):
            self.word = word or 1 / 0
            if word == "two":
                gate.pass_through()

        def __call__(self):
            return self.word

    serve.run(Only.bind("one"))
    with Traffic(port) as traffic:
        serve.run_many([serve.RunTarget(Only.bind("two"))], wait_for_applications_running=False)
        gate.wait_for_arrivals()
        assert "replaced in place" in status_of("Only").message
        gate.open()
        wait_until(lambda: status_of("Only").status == "HEALTHY", "the update ends")
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            serve.run(Only.bind(None))
    assert set(traffic.answers) == {"one", "two"}


def test_a_first_version_that_fails_gives_503(http):
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        serve.run(Says.bind(None))
    assert http.get("/").status_code == 503
    serve.run(Says.bind("mended"))
    assert http.get("/").text == "mended"


def test_an_old_replica_finishes_its_requests(gate):
    @serve.deployment
    def slow():
        gate.pass_through()
        return "finished"

    call = serve.run(slow.bind()).remote()
    (old,) = gate.wait_for_arrivals()
    serve.run_many([serve.RunTarget(slow.bind())], wait_for_applications_running=False)
    wanted = {"RUNNING": 1, "STOPPING": 1}
    wait_until(lambda: status_of("slow").replica_states == wanted, "the old one drains")
    time.sleep(MOMENT)
    gate.open()
    assert call.result() == "finished"
    wait_until(lambda: not is_running(old), "the old one ends")


def test_traffic_flows_while_the_controller_is_down_and_no_replica_restarts(port):
    handle = serve.run(Says.options(num_replicas=2).bind("up"))
    handle.remote().result()
    serving, pid = pids("Says"), pid_of(controller())
    with Traffic(port) as traffic:
        os.kill(pid, signal.SIGSTOP)
        traffic.go_on()
        assert handle.remote().result(timeout_s=PATIENCE) == "up"
        kill(pid)
        assert pids("Says") == serving
        serve.run(Says.bind("after"))
    assert set(traffic.answers) == {"up", "after"}


def test_a_dead_controller_leaves_no_socket_in_replicas_and_proxies():
    def sockets_after_a_restart():
        kill(pid_of(controller()))
        serve.status()
        wait_until(lambda: set(serve.status().proxies.values()) == {"HEALTHY"}, "it has adopted")
        return [process.num_fds() for process in processes]

    serve.run(Says.bind("up"))
    name = f"SERVE_PROXY_ACTOR-{ray.get_runtime_context().get_node_id()}-0"
    proxy = pid_of(ray.get_actor(name, "serve"))
    processes = [psutil.Process(pid) for pid in (proxy, *pids("Says"))]
    first, *_ = [sockets_after_a_restart() for _ in range(5)]
    # The first count may have come before the new controller's two connections to each.
    wait_until(
        lambda: all(p.num_fds() <= count + 2 for p, count in zip(processes, first, strict=True)),
        "the sockets are closed",
    )


def test_only_the_request_that_a_dead_replica_had_read_fails(runs):
    @serve.deployment
    async def records(name):
        runs.write(name)
        if name == "fatal":
            time.sleep(2 * PATIENCE)  # With its loop blocked, it reads no further call.
        return name

    handle = serve.run(records.bind())
    (pid,) = pids("records")
    fatal = handle.remote("fatal")
    runs.wait_for(1)
    unread = [handle.remote(name) for name in "abc"]
    time.sleep(MOMENT / 4)
    kill(pid)
    with pytest.raises(ray.exceptions.ActorDiedError, match="not repeated"):
        fatal.result(timeout_s=PATIENCE)
    assert [call.result(timeout_s=PATIENCE) for call in unread] == list("abc")
    assert runs.read() == ["fatal", *"abc"]


def test_a_replica_that_fails_its_health_checks_is_replaced():
    @serve.deployment(health_check_period_s=0.02)
    class Sickens:
        sick = False

        def sicken(self):
            self.sick = True

        async def check_health(self):
            assert not self.sick

    handle = serve.run(Sickens.bind())
    first = pids("Sickens")
    handle.sicken.remote().result()
    wait_until(lambda: pids("Sickens") - first, "another replica runs")
    wait_for_replicas("Sickens", 1)


def test_load_scales_a_deployment_up_from_zero_and_back(gate):
    scaling = {"min_replicas": 0, "max_replicas": 3, "target_ongoing_requests": 2}
    quickly = {"upscale_delay_s": 0, "downscale_delay_s": 0, "look_back_period_s": 0.1}

    @serve.deployment(autoscaling_config=scaling | quickly, max_ongoing_requests=2)
    async def waits():
        while not gate.is_open():
            await asyncio.sleep(0.01)
        return "done"

    handle = serve.run(waits.bind())
    wait_for_replicas("waits", 0)
    calls = [handle.remote() for _ in range(20)]
    wait_for_replicas("waits", 3)
    gate.open()
    assert {call.result() for call in calls} == {"done"}
    wait_for_replicas("waits", 0)
    assert handle.remote().result(timeout_s=PATIENCE) == "done"


def test_a_replica_gets_a_placement_group_of_its_own():
    @serve.deployment(placement_group_bundles=[{"CPU": 1}, {"slot": 1}])
    def grouped():
        return ray.util.get_current_placement_group().bundle_specs

    assert serve.run(grouped.bind()).remote().result() == [{"CPU": 1}, {"slot": 1}]
    serve.delete("default")
    wait_until(lambda: ray.available_resources().get("slot") == 1, "the group is removed")
