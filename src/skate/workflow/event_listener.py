"""Steps that wait, for an event or for a time, and go on waiting after a restart."""

import math
import time
from typing import Any

from skate.engine import ray
from skate.workflow.nodes import LABELS, as_labels


class EventListener:
    """Subclass this. It is made anew for each call, with no arguments."""

    async def poll_for_event(self, *args: Any, **kwargs: Any) -> Any:
        """Return the event, once there is one."""
        raise NotImplementedError(f"{type(self).__name__} must define poll_for_event")

    async def event_checkpointed(self, event: Any) -> None:
        """Called once the event is durable, so that its source may forget it."""


class TimerListener(EventListener):
    async def poll_for_event(self, timestamp: float) -> None:
        """Wait until a time, as `time.time` counts it."""
        import asyncio

        await asyncio.sleep(timestamp - time.time())


def wait_for_event(event_listener_type: type[EventListener], /, *args: Any, **kwargs: Any) -> Any:
    """Return a step whose result is the listener's event."""
    listener = event_listener_type
    if not (isinstance(listener, type) and issubclass(listener, EventListener)):
        raise TypeError(f"{listener!r} is not a subclass of workflow.EventListener")
    event = _waiting(_poll, task_id=f"{listener.__name__}.poll").bind(listener, *args, **kwargs)
    return _waiting(_acknowledge, task_id=listener.__name__).bind(listener, event)


def sleep(duration: float) -> Any:
    """Return a step that ends `duration` seconds after it first started."""
    if not math.isfinite(duration):
        raise ValueError(f"duration is {duration}; use a number of seconds")
    duration = max(float(duration), 0)
    return _waiting(_sleep, task_id="sleep", sleep=duration).bind(duration)


def _waiting(function: Any, **of_step: Any) -> Any:
    return ray.remote(**{"num_cpus": 0, LABELS: as_labels(of_step | {"checkpoint": True})})(
        function
    )


# Stored graphs name the next three.


def _poll(listener: type[EventListener], /, *args: Any, **kwargs: Any) -> Any:
    import asyncio

    return asyncio.run(listener().poll_for_event(*args, **kwargs))


def _acknowledge(listener: type[EventListener], event: Any) -> Any:
    import asyncio

    asyncio.run(listener().event_checkpointed(event))
    return event


def _sleep(duration: float) -> None:
    """Runs only outside a workflow: inside one, the manager keeps the time."""
    time.sleep(duration)
