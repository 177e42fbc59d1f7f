"""Serve with its default settings."""

import asyncio
import time

from measure import run_cases, seconds_each
from ray import serve
from serve_load import PORT, await_answer, load
from session import session


@serve.deployment
class Noop:
    async def __call__(self, request=None):
        return "ok"


def serve_handle_round_trip():
    def one_round():
        for _ in range(20):
            assert handle.remote().result() == "ok"

    return seconds_each(one_round, 20)


def serve_handle_many():
    async def caller():
        for _ in range(10):
            assert await handle.remote() == "ok"

    async def callers():
        await asyncio.gather(*(caller() for _ in range(32)))

    with asyncio.Runner() as runner:
        return seconds_each(lambda: runner.run(callers()), 320)


with session():
    start = time.perf_counter()
    serve.start(http_options={"port": PORT})
    handle = serve.run(Noop.bind())
    await_answer(b"ok")
    first_answer = time.perf_counter() - start
    run_cases(
        serve_handle_round_trip,
        serve_handle_many,
        serve_first_answer=lambda: first_answer,
        serve_default_noop=lambda: load()["each"],
    )
