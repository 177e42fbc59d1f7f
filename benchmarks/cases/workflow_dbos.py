"""The same steps on DBOS, which runs them in the calling process."""

import asyncio
import contextlib
import sqlite3

from dbos import DBOS
from measure import run_cases
from workflow_timing import seconds_per_step, storage_folder


@DBOS.step()
def increment(value):
    return value + 1


@DBOS.step()
async def increment_async(value):
    return value + 1


@DBOS.workflow()
def in_turn(steps):
    value = 0
    for _ in range(steps):
        value = increment(value)
    return value


@DBOS.workflow()
async def at_once(steps):
    return sum(await asyncio.gather(*map(increment_async, range(steps))))


def chain(steps):
    assert in_turn(steps) == steps


def fan_out(steps):
    assert runner.run(at_once(steps)) == steps * (steps + 1) // 2


if __name__ == "__main__":
    with storage_folder() as folder, asyncio.Runner() as runner:
        with contextlib.closing(sqlite3.connect(path := f"{folder}/dbos.sqlite")) as database:
            database.execute("PRAGMA journal_mode = WAL")
        url = f"sqlite:///{path}"
        DBOS(config={"name": "benchmark", "system_database_url": url, "log_level": "ERROR"})
        DBOS.launch()
        try:
            run_cases(
                workflow_chain=lambda: seconds_per_step(chain),
                workflow_fan_out=lambda: seconds_per_step(fan_out),
                workflow_single=lambda: seconds_per_step(chain, 1),
            )
        finally:
            DBOS.destroy()
