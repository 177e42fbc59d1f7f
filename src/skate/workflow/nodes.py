"""Calls and remote functions in a form that belongs to neither engine, and steps' options.

Stored pickles name `Node` and `Remote`, so both must keep their names and their attributes.
"""

import functools
import importlib
import json
import os
from collections.abc import Callable, Mapping
from typing import Any

from skate.engine import NAME, ray
from skate.workflow.common import checked_id, metadata_as_json

importlib.import_module(f"{NAME}.dag")  # Ray has `ray.dag` only once it has been imported.

# Both engines accept any labels on a task, so a step's options travel as one of them.
LABELS, _LABEL = "_labels", "skate.workflow"


class Node:
    """A call that has not been made, as `.step()` returns it or as a step's code captured it."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        options: Mapping[str, Any],
        uuid: str = "",
        *,
        nested_by_value: bool = False,
        captured: bool = False,
    ) -> None:
        self.function = function
        self.args = args
        self.kwargs = kwargs
        self.options = options
        self.uuid = uuid or os.urandom(16).hex()
        # Inside a container, it stands for its result, and not for a reference to that.
        self.nested_by_value = nested_by_value
        self.captured = captured

    def run(self, workflow_id: str | None = None, metadata: dict[str, Any] | None = None) -> Any:
        from skate.workflow.api import run

        return run(self, workflow_id=workflow_id, metadata=metadata)

    def run_async(
        self, workflow_id: str | None = None, metadata: dict[str, Any] | None = None
    ) -> "ray.ObjectRef[Any]":
        from skate.workflow.api import run_async

        return run_async(self, workflow_id=workflow_id, metadata=metadata)


def is_node(value: object) -> bool:
    return isinstance(value, Node | ray.dag.DAGNode)


def as_node(node: Any) -> Node:
    if isinstance(node, Node):
        return node
    if isinstance(node, ray.dag.FunctionNode):
        function, args, options = node._body, node.get_args(), node.get_options()
    elif isinstance(node, ray.dag.MultiOutputNode):
        function, args, options = outputs, node.get_args(), {}
    else:
        raise TypeError(
            f"A workflow cannot have a {type(node).__name__} here: its steps are calls of "
            "functions. For durable state, use a virtual actor"
        )
    return Node(function, args, node.get_kwargs(), options, node.get_stable_uuid())


def outputs(*results: Any) -> list[Any]:
    return list(results)


class Remote:
    """A remote function whose `.options()` adds to its step's options instead of replacing them."""

    def __init__(self, function: Callable[..., Any], defaults: Mapping[str, Any]) -> None:
        self._function = function
        self._defaults = defaults

    @classmethod
    def of(cls, remote: Any) -> "Remote":
        node = remote.bind()
        return cls(node._body, node.get_options())

    @functools.cached_property
    def _real(self) -> Any:
        # Made late, since a function that calls itself is still incomplete when this is unpickled.
        return ray.remote(**{"num_returns": None, **self._defaults})(self._function)

    def options(self, **changes: Any) -> "Remote":
        labels = {**(self._defaults.get(LABELS) or {}), **(changes.get(LABELS) or {})}
        labels |= as_labels(step_options(self._defaults) | step_options(changes))
        return Remote(self._function, {**self._defaults, **changes, LABELS: labels})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._real, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._real(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Remote, (self._function, self._defaults)


def step_options(engine_options: Mapping[str, Any]) -> dict[str, Any]:
    label = (engine_options.get(LABELS) or {}).get(_LABEL)
    return json.loads(label) if label else {}


def as_labels(of_step: Mapping[str, Any]) -> dict[str, str]:
    return {_LABEL: json.dumps(of_step)}


class options:
    """A step's options: a decorator above `@remote`, or unpacked into `.options(**...)`."""

    def __init__(self, **given: Any) -> None:
        valid = ("task_id", "metadata", "catch_exceptions", "checkpoint")
        if unknown := [name for name in given if name not in valid]:
            raise ValueError(f"{unknown[0]!r} is not an option of a step; use {', '.join(valid)}")
        given = {name: value for name, value in given.items() if value is not None}
        if "task_id" in given:
            checked_id("task_id", given["task_id"])
        for name in ("catch_exceptions", "checkpoint"):
            if not isinstance(given.get(name, False), bool):
                raise TypeError(f"{name} must be True or False, not {given[name]!r}")
        metadata_as_json(given.get("metadata"))
        self._as_options = {LABELS: as_labels(given)}

    def keys(self) -> list[str]:
        return list(self._as_options)

    def __getitem__(self, key: str) -> dict[str, str]:
        return self._as_options[key]

    def __call__(self, remote: Any) -> Remote:
        if not isinstance(remote, Remote | ray.remote_function.RemoteFunction):
            raise ValueError("workflow.options decorates a remote function; put it above @remote")
        return Remote.of(remote).options(**self)
