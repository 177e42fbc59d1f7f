"""Serve with a deep queue at the replica and no access log."""

import numpy as np
from fastapi import FastAPI
from measure import run_cases
from pydantic import BaseModel
from ray import serve
from serve_load import MEGABYTE, PORT, await_answer, load, noop_cases
from session import session
from starlette.responses import StreamingResponse

tuned = serve.deployment(max_ongoing_requests=1000, logging_config={"enable_access_log": False})
api = FastAPI()


class Order(BaseModel):
    item: str
    count: int


@tuned
class Noop:
    async def __call__(self, request):
        return "ok"


@tuned
@serve.ingress(api)
class Shop:
    @api.post("/")
    async def order(self, order: Order) -> Order:
        return Order(item=order.item, count=order.count + 1)


@tuned
class Batches:
    def __init__(self):
        self.weights = np.ones((256, 256), np.float32)

    @serve.batch(max_batch_size=16)
    async def __call__(self, requests):
        return (np.ones((len(requests), 256), np.float32) @ self.weights)[:, 0].tolist()


@tuned
class Streams:
    async def __call__(self, request):
        async def tokens():
            for _ in range(100):
                yield b"token "

        return StreamingResponse(tokens())


@tuned
class Echo:
    async def __call__(self, request):
        return await request.body()


def deploy(deployment, expected, body=None):
    serve.run(deployment.bind())
    await_answer(expected, body)


def case(deployment, expected, body=None, connections=32):
    def measure():
        deploy(deployment, expected, body)
        return load(connections, body)["each"]

    return measure


with session():
    serve.start(http_options={"port": PORT})
    run_cases(
        **noop_cases(lambda: deploy(Noop, b"ok")),
        serve_fastapi=case(Shop, b'{"item":"tea","count":2}', b'{"item": "tea", "count": 1}'),
        serve_batching=case(Batches, b"256.0"),
        serve_streaming=case(Streams, b"token " * 100),
        serve_1mb=case(Echo, MEGABYTE, MEGABYTE, connections=8),
    )
