"""Starting, awaiting and ending the actors of an algorithm."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from skate.engine import ray

_SECONDS_TO_STOP = 5


def start_actor(cls: type, *arguments: Any, **options: Any) -> Any:
    threads = max(1, int(options["num_cpus"]))

    # Defined here to be sent by value. The runtime then sees that it uses PyTorch, and imports
    # that once for a node instead of once in each actor.
    class Hosted(cls):  # type: ignore[misc]
        def __init__(self, *arguments: Any) -> None:
            torch.set_num_threads(threads)
            super().__init__(*arguments)

    Hosted.__name__ = Hosted.__qualname__ = cls.__name__
    return ray.remote(Hosted).options(**options).remote(*arguments)


def gather(refs: Sequence[Any]) -> list[Any]:
    """Like `get`, but the first failure is raised at once: the others may be waiting for it."""
    values, waiting = {}, list(refs)
    while waiting:
        (ready,), waiting = ray.wait(waiting)
        values[ready] = ray.get(ready)
    return [values[ref] for ref in refs]


def stop_actors(actors: Sequence[Any]) -> None:
    """Give each a moment for its `stop` method, and kill it."""
    if not (actors and ray.is_initialized()):
        return
    refs = [actor.stop.remote() for actor in actors]
    stopped, _ = ray.wait(refs, num_returns=len(refs), timeout=_SECONDS_TO_STOP)
    for actor in actors:
        ray.kill(actor)
    for ref in stopped:
        with contextlib.suppress(ray.exceptions.RayActorError):
            ray.get(ref)
