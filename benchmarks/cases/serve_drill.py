"""Updates, scaling and a controller's death under `wrk`. It fails if any request does.

skate run benchmarks/cases/serve_drill.py [UPDATES]
"""

import contextlib
import os
import signal
import sys
import time

import ray
from ray import serve
from serve_load import PORT, await_answer, start_wrk

UPDATES = int(sys.argv[1]) if sys.argv[1:] else 20
# So that a request that waited for a new replica would stand out.
START_SECONDS = 0.5


@serve.deployment(num_replicas=2)
class Model:
    def __init__(self, answer):
        time.sleep(START_SECONDS)
        self.answer = answer.encode()

    async def __call__(self):
        return self.answer


def deploy(answer, **options):
    serve.run(Model.options(**options).bind(answer))
    await_answer(answer.encode())


def rolling_updates():
    for version in range(UPDATES):
        deploy(f"version {version}")


def broken_update():
    with contextlib.suppress(RuntimeError):
        deploy(None)
    assert serve.status().applications["default"].status == "DEPLOY_FAILED"


def scaling():
    for count in (4, 1, 2):
        deploy(f"{count} replicas", num_replicas=count)


def controller_kill():
    controller = ray.get_actor("SERVE_CONTROLLER_ACTOR", namespace="serve")
    os.kill(ray.get(controller.__ray_call__.remote(lambda _: os.getpid())), signal.SIGKILL)
    deploy("recovered")


ray.init(address="local", num_cpus=8)
serve.start(http_options={"port": PORT})
deploy("first")
for drill in (rolling_updates, broken_update, scaling, controller_kill):
    wrk, finish = start_wrk(600, 32)
    try:
        time.sleep(0.2)
        drill()
    finally:
        wrk.send_signal(signal.SIGINT)
    figures = finish()
    print(drill.__name__, figures, flush=True)
    assert figures["requests"] and not figures["failed"]
