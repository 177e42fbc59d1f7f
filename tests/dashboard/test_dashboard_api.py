"""The state API over HTTP, and metrics."""

import os
import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import get, wait_all, wait_until

import skate as ray
from skate.util import metrics

RAY_PYTHON = os.environ.get("SKATE_TEST_RAY_PYTHON")

RAYS_CLIENT = """
import dataclasses, os, requests, sys
from ray.scripts.scripts import cli
from ray.util import state
from ray.util.state.common import StateResource, resource_to_schema

url = sys.argv[1]
token = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
for name in "tasks actors nodes jobs placement_groups objects workers runtime_envs".split():
    assert getattr(state, f"list_{name}")(url, detail=True), name
    # Without pydantic, Ray takes no key that it does not know.
    known = resource_to_schema(StateResource(name)).columns()
    reply = requests.get(f"{url}/api/v0/{name}", headers=token).json()
    for row in reply["data"]["result"]["result"]:
        assert row.keys() <= known, row.keys() - known
    for flags in ([], ["--detail"]):
        cli(["list", name.replace("_", "-"), "--address", url, *flags], standalone_mode=False)
for name in ("tasks", "actors", "objects"):
    cli(["summary", name, "--address", url], standalone_mode=False)
failed = state.list_tasks(url, filters=[("name", "=", "halve"), ("state", "=", "FAILED")])
assert len(failed) == 2 and "odd" in state.get_task(failed[0].task_id, url).error_message
[dead] = state.list_actors(url, filters=[("name", "=", "closed")], detail=True)
assert "kill" in dead.death_cause["actor_died_error_context"]["error_message"]
"""


@ray.remote
def halve(number):
    print("halving", number)
    assert number % 2 == 0, "odd"
    return number // 2


@ray.remote
class Till:
    def __init__(self):
        self.sales = metrics.Counter("sales", "Things sold", tag_keys=("item",))
        self.prices = metrics.Histogram("prices", "Their prices", boundaries=[1, 10])
        self.namesake = metrics.Counter("tasks")

    def sell(self, item, price):
        self.sales.inc(tags={"item": item})
        self.prices.observe(price)
        self.namesake.inc()


def listed(client, resource, **query):
    reply = client.get(f"/api/v0/{resource}", params=query).json()
    assert (reply["result"], reply["msg"]) == (True, "")
    return reply["data"]["result"]


@pytest.fixture(scope="module", autouse=True)
def _five_tasks(client):
    wait_all([halve.remote(number) for number in range(5)])

    def counts():
        summary = listed(client, "tasks/summarize")["result"]["node_id_to_summary"]["cluster"]
        return summary["summary"].get("halve", {}).get("state_counts")

    wait_until(lambda: counts() == {"FINISHED": 3, "FAILED": 2}, "the tasks are reported")


def test_lists_are_filtered_and_limited(client):
    query = {"filter_keys": ["name", "state"], "filter_predicates": ["=", "!="]}
    found = listed(client, "tasks", **query, filter_values=["halve", "FINISHED"], detail=True)
    assert [task["state"] for task in found["result"]] == ["FAILED"] * 2
    first = listed(client, "tasks", limit=1)
    assert (len(first["result"]), first["num_filtered"] >= 5) == (1, True)
    assert listed(client, "nodes")["result"][0]["resources_total"]["CPU"] == 4
    for resource in ("actors", "jobs", "placement_groups", "objects", "workers", "runtime_envs"):
        assert isinstance(listed(client, resource)["result"], list)
    log = client.get("/api/v0/logs/file", params={"task_id": found["result"][0]["task_id"]})
    assert log.text in ("halving 1\n", "halving 3\n")
    events = client.get("/api/v0/tasks/timeline").json()
    assert sum(event["name"] == "halve" for event in events) == 5


@pytest.mark.parametrize(
    ("path", "status", "reason"),
    [
        ("v0/things", 404, "use one of tasks"),
        ("v0/tasks?limit=many", 400, "limit"),
        ("v0/tasks?limit=-1", 400, "limit"),
        ("v0/tasks?timeout=0", 400, "timeout"),
        ("v0/tasks?filter_keys=state", 400, "equally often"),
        ("v0/tasks?filter_keys=colour&filter_predicates==&filter_values=red", 400, "colour"),
        ("v0/tasks?filter_keys=job_id&filter_predicates==&filter_values=zz", 400, "zz"),
        ("v0/tasks/summarize?summary_by=lineage", 400, "summary_by"),
        ("v0/logs/file", 400, "task_id"),
        ("v0/logs/file?actor_id=ab", 400, "ab"),
        ("v0/logs/file?task_id=ab&attempt_number=1", 400, "attempt_number"),
        ("view/explanation?id=ab", 400, "ab"),
        ("view/timeline?limit=100001", 400, "limit"),
    ],
)
def test_mistake_is_named(client, path, status, reason):
    reply = client.get(f"/api/{path}")
    assert (reply.status_code, reason in reply.text) == (status, True), reply.text


@pytest.mark.slow
@pytest.mark.skipif(not RAY_PYTHON, reason="needs Ray's Python in SKATE_TEST_RAY_PYTHON")
def test_rays_own_client_and_commands_load_the_rows(url, client):
    closed = ray.remote(type("Shop", (), {})).options(name="closed").remote()
    get(closed.__ray_ready__.remote())
    ray.kill(closed)
    group = ray.util.placement_group([{"CPU": 99}])
    waiting = halve.options(name="waits", num_gpus=1).remote([ray.put(0)])
    job = {"entrypoint": "python -c 'import ray, time; ray.init(); time.sleep(600)'"}
    client.post("/api/jobs/", json=job | {"runtime_env": {"env_vars": {"A": "b"}}})
    wait_until(lambda: listed(client, "runtime_envs")["result"], "the job has joined")
    variables = {**os.environ, "RAY_USAGE_STATS_ENABLED": "0", "PYTHONPATH": ""}
    subprocess.run([RAY_PYTHON, "-c", RAYS_CLIENT, url], env=variables, check=True)
    del group, waiting


def test_metrics_of_the_cluster_and_of_its_users(client):
    def total(name, **labels):
        families = text_string_to_metric_families(client.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return sum(
            s.value for s in samples if s.name == name and s.labels.items() >= labels.items()
        )

    item = 'say "hi"\n\\'
    tills = [Till.remote(), Till.remote()]
    get([till.sell.remote(item, price) for till in tills for price in (0.5, 5, 50)])
    wait_until(lambda: total("ray_sales_total", item=item) == 6, "both tills have reported")
    wait_until(lambda: total("ray_tasks_counter_total") == 6, "all is reported")
    assert [total("ray_prices_bucket", le=bound) for bound in ("1.0", "10.0", "+Inf")] == [2, 4, 6]
    assert (total("ray_prices_count"), total("ray_prices_sum")) == (6, 111)
    assert total("ray_tasks", Name="halve", State="FAILED") == 2
    assert total("ray_actors", Name="Till", State="ALIVE") == 2
    assert total("ray_resources", Name="CPU") == 4
