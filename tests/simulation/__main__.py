"""Play seeded schedules of faults on a simulated cluster, and check the invariants."""

import argparse
import multiprocessing
import os
import sys
import traceback
from collections import defaultdict

from .invariants import Broken
from .machine import describe, shorten
from .world import play


def outcomes(seeds):
    """For each seed: itself, how many events it took, and what went wrong."""
    return [
        (seed, world.event_count, error and summary(error))
        for seed, (world, error) in zip(seeds, play(seeds), strict=True)
    ]


def summary(error):
    if isinstance(error, Broken):
        return error.args[0]
    return f"{type(error).__name__} in {traceback.extract_tb(error.__traceback__)[-1].name}"


def replay(seed):
    ((world, error),) = play([seed])
    print(*describe(world.history), sep="\n")
    if error:
        print(shorten("".join(traceback.format_exception(error))), end="")
    return bool(error)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--schedules", type=int, default=10_000, help="default: 10,000")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--replay", type=int, metavar="SEED", help="play one, and show its history")
    options = parser.parse_args()
    if options.replay is not None:
        return replay(options.replay)
    seeds = range(options.first_seed, options.first_seed + options.schedules)
    batches = [seeds[start : start + 50] for start in range(0, len(seeds), 50)]
    failures, events = defaultdict(list), 0
    with multiprocessing.Pool(len(os.sched_getaffinity(0))) as pool:
        for batch in pool.imap(outcomes, batches):
            for seed, count, problem in batch:
                events += count
                if problem:
                    failures[problem].append((count, seed))
    for problem, found in failures.items():
        print(f"{len(found)} broke {problem!r}; the shortest is --replay {min(found)[1]}")
    failed = sum(map(len, failures.values()))
    print(f"{len(seeds):,} schedules, {events:,} events, {failed:,} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
