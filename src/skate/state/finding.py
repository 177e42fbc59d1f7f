"""Chooses the cluster to look at."""

import os

from skate import system
from skate.api import discovery
from skate.state.reader import LOCAL


def find_address(given: str | None) -> str:
    """Take what was given, `RAY_ADDRESS`, this machine's cluster, or a program's own runtime."""
    address = given if given and given != "auto" else os.environ.get("RAY_ADDRESS")
    if address and address not in ("auto", "local"):
        return discovery.resolve(address)
    if found := discovery.find_cluster(None):
        return found
    runtimes = [f"{LOCAL}{pid}" for pid in system.local_runtimes()]
    if len(runtimes) == 1:
        return runtimes[0]
    if runtimes:
        raise ConnectionError(
            f"{len(runtimes)} programs here have runtimes of their own. Choose one with --address: "
            + ", ".join(f"{name} ({_program_of(name)})" for name in runtimes)
        )
    raise ConnectionError(
        "No cluster is running on this machine. Start one with `skate start --head`, "
        "or give --address=HOST:PORT"
    )


def _program_of(address: str) -> str:
    from skate.state.reader import Reader
    from skate.wire.state_messages import GetJobs, JobRecords

    try:
        with Reader(address, timeout=1) as reader:
            return " ".join(job.entrypoint[:60] for job in reader.ask(JobRecords, GetJobs).jobs)
    except ConnectionError:
        return "not answering"
