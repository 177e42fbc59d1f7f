"""Calls to other nodes, and placement groups that span two."""

import ray
from call_patterns import many, round_trip
from measure import run_cases, seconds_each
from ray.util.placement_group import placement_group, remove_placement_group
from three_nodes import three_nodes

GROUPS = 100


@ray.remote(num_cpus=1)
def echo(value):
    return value


@ray.remote(num_cpus=1)
class Server:
    def echo(self, value):
        return value


def on_actor(pattern):
    server = Server.remote()
    try:
        return pattern(server.echo)
    finally:
        ray.kill(server)


def placement_groups():
    # Small enough that a round need not wait for the last one's resources to come back.
    bundles = [{"CPU": 0.001}] * 2

    def one_round():
        groups = [placement_group(bundles, strategy="STRICT_SPREAD") for _ in range(GROUPS)]
        assert all(group.wait(60) for group in groups)
        for group in groups:
            remove_placement_group(group)

    return seconds_each(one_round, GROUPS)


if __name__ == "__main__":
    with three_nodes():
        run_cases(
            placement_groups,
            remote_task_round_trip=lambda: round_trip(echo),
            remote_task_many=lambda: many(echo),
            remote_actor_round_trip=lambda: on_actor(round_trip),
            remote_actor_many=lambda: on_actor(many),
        )
