"""The ways of calling a task or a method that are timed, on one machine and between nodes."""

import ray
from measure import BATCH, ROUND_TRIPS, seconds_per_echo


def round_trip(target):
    return seconds_per_echo(
        lambda values: [ray.get(target.remote(value)) for value in values], ROUND_TRIPS
    )


def many(target):
    return seconds_per_echo(
        lambda values: ray.get([target.remote(value) for value in values]), BATCH
    )
