"""Tasks and actor calls that do no work, in the patterns of `ray microbenchmark`."""

import numpy as np
import ray
from call_patterns import many, round_trip
from measure import BATCH, CPUS, run_cases, seconds_each
from session import session

CALLERS = 4


@ray.remote
def echo(value):
    return value


@ray.remote
class Server:
    def echo(self, value):
        return value

    def length(self, value):
        return len(value)


@ray.remote
class AsyncServer:
    async def echo(self, value):
        return value


@ray.remote
class Submitter:
    def echo_all(self, values):
        return ray.get([echo.remote(value) for value in values])


@ray.remote
def echo_across(servers, values):
    return ray.get([servers[value % len(servers)].echo.remote(value) for value in values])


def from_several_callers(start_caller, calls_each):
    values = list(range(calls_each))

    def one_round():
        answers = ray.get([start_caller(index, values) for index in range(CALLERS)])
        assert answers == [values] * CALLERS

    return seconds_each(one_round, CALLERS * calls_each)


def with_reference(value):
    server, ref = Server.remote(), ray.put(value)

    def one_round():
        assert ray.get([server.length.remote(ref) for _ in range(BATCH)]) == [len(value)] * BATCH

    return seconds_each(one_round, BATCH)


def task_round_trip():
    return round_trip(echo)


def task_many():
    return many(echo)


def task_from_workers():
    submitters = [Submitter.remote() for _ in range(CALLERS)]
    return from_several_callers(
        lambda index, values: submitters[index].echo_all.remote(values), BATCH // 2
    )


def actor_round_trip():
    server = Server.remote()
    return round_trip(server.echo)


def actor_many():
    server = Server.remote()
    return many(server.echo)


def actor_n_to_n():
    servers = [Server.remote() for _ in range(CPUS)]
    return from_several_callers(lambda _, values: echo_across.remote(servers, values), BATCH)


def async_round_trip():
    server = AsyncServer.remote()
    return round_trip(server.echo)


def async_many():
    server = AsyncServer.remote()
    return many(server.echo)


def threaded_round_trip():
    server = Server.options(max_concurrency=16).remote()
    return round_trip(server.echo)


def threaded_many():
    server = Server.options(max_concurrency=16).remote()
    return many(server.echo)


def ref_argument_small():
    return with_reference(b"small")


def ref_argument_large():
    return with_reference(np.ones(10**6, dtype=np.uint8))


def wait_1000_refs():
    def one_round():
        refs = pending = [echo.remote(index) for index in range(1000)]
        finished = []
        while pending:
            ready, pending = ray.wait(pending)
            finished += ready
        assert len(finished) == len(refs) and set(finished) == set(refs)

    return seconds_each(one_round, 1)


if __name__ == "__main__":
    with session():
        run_cases(
            task_round_trip,
            task_many,
            task_from_workers,
            actor_round_trip,
            actor_many,
            actor_n_to_n,
            async_round_trip,
            async_many,
            threaded_round_trip,
            threaded_many,
            ref_argument_small,
            ref_argument_large,
            wait_1000_refs,
        )
