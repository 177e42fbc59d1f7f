"""Frees a run's placement group if the task or actor that called `fit` is killed.

A group otherwise lasts as long as the job, and a retry of that task would wait for ever for the
resources that its first attempt took. Only on skate does a group end with its actor.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from skate import engine
from skate.engine import ray


class GroupWitness:
    """Like any actor, it dies with the process that made it."""

    def wait(self) -> None:
        threading.Event().wait()


class GroupSweeper:
    def __init__(self, group: Any, witness: Any) -> None:
        # All in the constructor, which runs again elsewhere if this node is lost too.
        with contextlib.suppress(ray.exceptions.RayActorError):
            ray.get(witness.wait.remote())
        ray.util.remove_placement_group(group)
        ray.kill(ray.get_runtime_context().current_actor)


_witness: Any = ray.remote(num_cpus=0, max_task_retries=-1)(GroupWitness)
_sweeper: Any = ray.remote(num_cpus=0, max_restarts=-1, lifetime="detached")(GroupSweeper)


@contextlib.contextmanager
def owning(group: Any) -> Iterator[None]:
    """Remove the group when the block ends, or this process does."""
    with contextlib.ExitStack() as on_exit:
        on_exit.callback(ray.util.remove_placement_group, group)
        context = ray.get_runtime_context()
        ends_with_us = engine.NAME == "skate" and context.get_actor_id()
        if context.worker.mode == ray.WORKER_MODE and not ends_with_us:
            node = context.get_node_id()
            near = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
            witness = _witness.options(scheduling_strategy=near(node, soft=False)).remote()
            on_exit.callback(ray.kill, witness)
            _sweeper.options(scheduling_strategy=near(node, soft=True)).remote(group, witness)
        yield
