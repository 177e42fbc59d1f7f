"""`@workflow.step`, Ray 1.x's way to write a workflow."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from skate.engine import ray
from skate.workflow.nodes import Node, options


class StepFunction:
    def __init__(self, function: Callable[..., Any], given: Mapping[str, Any]) -> None:
        functools.update_wrapper(self, function)
        self._function = function
        self._given = given
        rest = dict(given)
        of_step = {
            key: rest.pop(key, None) for key in ("metadata", "catch_exceptions", "checkpoint")
        }
        # In this form, `max_retries` counts exceptions as well as crashes.
        self._options = {
            "retry_exceptions": rest.get("max_retries") is not None,
            **options(task_id=rest.pop("name", None), **of_step),
            **rest,
        }

    def options(self, **changes: Any) -> "StepFunction":
        changed = StepFunction(self._function, {**self._given, **changes})
        ray.remote(**changed._options)(self._function)  # Refuses mistakes now, not in the manager.
        return changed

    def step(self, /, *args: Any, **kwargs: Any) -> Node:
        """Return the call as a workflow, to run or to pass to another step."""
        return Node(self._function, args, kwargs, self._options, nested_by_value=True)

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        name = self._function.__name__
        raise TypeError(f"{name} is a step; call it as {name}.step(...).run()")

    def __reduce__(self) -> tuple[Any, ...]:
        return StepFunction, (self._function, self._given)


def step(function: Callable[..., Any] | None = None, /, **given: Any) -> Any:
    """Make a function a step: `@step`, or `@step(**options)`."""
    if function is None:
        return functools.partial(step, **given)
    return StepFunction(function, {}).options(**given)
