"""Updates, scaling and a controller's death under `wrk`. It fails if any request fails or stalls.

skate run benchmarks/cases/serve_drill.py
"""

import argparse
import contextlib
import os
import signal
import time

import ray
from ray import serve
from serve_load import PORT, await_answer, fetch, start_wrk

from skate.serve.client import apply_config
from skate.serve.schema import parse_config

# So that a request that waited for a new replica would count as stalled.
START_SECONDS = 0.6


@serve.deployment(num_replicas=2)
class Model:
    def __init__(self, answer):
        time.sleep(START_SECONDS)
        self.answer = answer.encode()

    def reconfigure(self, config):
        self.answer = config["answer"].encode()

    async def __call__(self):
        return self.answer


app = Model.bind("unconfigured")


def deploy(answer):
    serve.run(Model.bind(answer))
    await_answer(answer.encode())


def declare(answer, num_replicas=2):
    """Deploy as from a config file, where a new count or user_config restarts no replica."""
    model = {"name": "Model", "num_replicas": num_replicas, "user_config": {"answer": answer}}
    config = {"applications": [{"import_path": "serve_drill:app", "deployments": [model]}]}
    apply_config(parse_config(config, "drill"), wait=True)
    await_answer(answer.encode())
    assert status().replica_states == {"RUNNING": num_replicas}


def status():
    return serve.status().applications["default"].deployments["Model"]


def break_with(update):
    answer = fetch()
    with contextlib.suppress(RuntimeError):
        update(None)
    assert status().status == "DEPLOY_FAILED" and "Traceback" in status().message
    assert fetch() == answer


def code_updates():
    for version in range(flags.updates):
        deploy(f"version {version}")


def broken_code():
    break_with(deploy)


def config_updates():
    for version in range(flags.updates):
        declare(f"config {version}")


def broken_config():
    break_with(declare)


def scaling():
    for count in (2, 5, 1, 2):
        declare("scaled", count)


def controller_kill():
    """In the middle of an update, which its successor finishes."""
    controller = ray.get_actor("SERVE_CONTROLLER_ACTOR", namespace="serve")
    pid = ray.get(controller.__ray_call__.remote(lambda _: os.getpid()))
    serve.run_many([serve.RunTarget(Model.bind("recovered"))], wait_for_applications_running=False)
    await_answer(b"recovered")
    os.kill(pid, signal.SIGKILL)
    while status().status != "HEALTHY":
        time.sleep(0.05)


def under_load(drill):
    wrk, finish = start_wrk(600, 32)
    try:
        time.sleep(0.2)
        drill()
        time.sleep(min(flags.stall, 1))
    finally:
        wrk.send_signal(signal.SIGINT)
    figures = finish()
    print(
        f"{drill.__name__}: {figures['requests']} requests, {figures['failed']} failed or stalled, "
        f"the slowest {figures['worst'] * 1e3:.0f} ms"
    )
    assert figures["requests"] and not figures["failed"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=20)
    parser.add_argument("--stall", type=float, default=START_SECONDS / 2, help="in seconds")
    flags = parser.parse_args()
    ray.init(address="local", num_cpus=8)
    # `wrk` does not see a request that is never answered, so the proxy makes it an error.
    serve.start(http_options={"port": PORT, "request_timeout_s": flags.stall})
    deploy("first")
    for drill in (
        code_updates,
        broken_code,
        config_updates,
        broken_config,
        scaling,
        controller_kill,
    ):
        under_load(drill)
