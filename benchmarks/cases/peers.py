"""The echo calls of `calls.py` on runtimes with another API: `peers.py ENGINE [CASE...]`.

Each engine yields two functions that echo a list through another process: one call after the
other, and all submitted before any is awaited. Every value is a call of its own, never a chunk.
"""

import asyncio
import multiprocessing
import sys
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager

from measure import BATCH, CPUS, ROUND_TRIPS, run_cases, seconds_per_echo


def echo(value):
    return value


def patterns(submit, result):
    def in_turn(values):
        return [result(submit(value)) for value in values]

    def at_once(values):
        futures = [submit(value) for value in values]
        return [result(future) for future in futures]

    return in_turn, at_once


def pool_patterns(workers):
    return patterns(lambda value: workers.apply_async(echo, (value,)), lambda job: job.get())


@contextmanager
def executor():
    with ProcessPoolExecutor(CPUS) as workers:
        yield patterns(lambda value: workers.submit(echo, value), Future.result)


@contextmanager
def pool():
    with multiprocessing.Pool(CPUS) as workers:
        yield pool_patterns(workers)


@contextmanager
def mpire():
    from mpire import WorkerPool

    with WorkerPool(CPUS) as workers:
        yield pool_patterns(workers)


@contextmanager
def dask():
    from distributed import Client

    with Client(
        n_workers=CPUS, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as client:
        # Without pure=False, Dask would answer a repeated call from its cache.
        in_turn, _ = patterns(
            lambda value: client.submit(echo, value, pure=False), lambda future: future.result()
        )
        yield in_turn, lambda values: client.gather(client.map(echo, values, pure=False))


@contextmanager
def xoscar():
    import uvloop
    import xoscar as xo
    from xoscar.backends.allocate_strategy import ProcessIndex

    class Server(xo.Actor):
        def echo(self, value):
            return value

    async def in_turn(values):
        return [await server.echo(value) for value in values]

    async def at_once(values):
        return await asyncio.gather(*[server.echo(value) for value in values])

    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        run = runner.get_loop().run_until_complete
        processes = run(xo.create_actor_pool("127.0.0.1", n_process=1))
        try:
            # Process 0 is this one, where a call would never leave the event loop.
            place = {"address": processes.external_address, "allocate_strategy": ProcessIndex(1)}
            server = run(xo.create_actor(Server, **place))
            yield lambda values: run(in_turn(values)), lambda values: run(at_once(values))
        finally:
            run(processes.stop())


@contextmanager
def monarch():
    from monarch.actor import Actor, endpoint, this_host

    class Server(Actor):
        @endpoint
        def echo(self, value):
            return value

    processes = this_host().spawn_procs({"cpus": 1})
    try:
        server = processes.spawn("server", Server)
        yield patterns(server.echo.call_one, lambda future: future.get())
    finally:
        processes.stop().get()


def echo_forever(connection):
    while True:
        connection.send(connection.recv())


@contextmanager
def pipe():
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.Process(target=echo_forever, args=(theirs,), daemon=True)
    child.start()
    in_turn, burst = patterns(ours.send, lambda _: ours.recv())

    def at_once(values, window=100):
        # Both ends would block for good once the unread replies filled the pipe.
        starts = range(0, len(values), window)
        return [value for start in starts for value in burst(values[start : start + window])]

    try:
        yield in_turn, at_once
    finally:
        child.kill()
        child.join()


TASK_ENGINES = (executor, pool, mpire, dask)
ACTOR_ENGINES = (xoscar, monarch, pipe)


def main():
    engine = {engine.__name__: engine for engine in TASK_ENGINES + ACTOR_ENGINES}[sys.argv.pop(1)]
    kind = "task" if engine in TASK_ENGINES else "actor"
    with engine() as (in_turn, at_once):
        run_cases(
            **{
                f"{kind}_round_trip": lambda: seconds_per_echo(in_turn, ROUND_TRIPS),
                f"{kind}_many": lambda: seconds_per_echo(at_once, BATCH),
            }
        )


if __name__ == "__main__":
    main()
