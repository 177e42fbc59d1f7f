"""Turns the nodes that a user has bound into a `Graph` of plain records."""

import inspect
import pickle
import re
from collections.abc import Mapping
from typing import Any, Final

import cloudpickle

from skate.engine import ray
from skate.workflow import values
from skate.workflow.common import metadata_as_json
from skate.workflow.nodes import LABELS, Node, as_node, is_node, step_options
from skate.workflow.records import Graph, Program, Step, Task, Value

_DEFAULT_MAX_RETRIES: Final = 3

# An argument that is a node, or a value with the nodes that it contains.
_Argument = Node | tuple[Value, list[Node]]


def build(
    root: Any,
    args: tuple[Any, ...] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    checkpoint: bool = True,
    reader: values.Reader | None = None,
) -> Program:
    """`args` and `kwargs` are what an `InputNode` stands for; `checkpoint` is the default."""
    if not is_node(root):
        raise TypeError(f"A workflow is a graph made with .bind(), not a {type(root).__name__}")
    return _Builder(args, kwargs or {}, checkpoint, values.Writer(reader)).build(as_node(root))


class _Builder:
    def __init__(
        self,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        checkpoint: bool,
        writer: values.Writer,
    ) -> None:
        self._args, self._kwargs = args, kwargs
        self._checkpoint = checkpoint
        self._writer = writer
        self._inputs = (ray.dag.InputNode, ray.dag.InputAttributeNode)
        self._nodes = (Node, ray.dag.DAGNode)
        self._graph = Graph([], [])
        self._index_of: dict[str, int] = {}
        # These are keyed by ids, so each keeps its object alive.
        self._arguments: dict[int, tuple[Any, _Argument]] = {}
        self._functions: dict[int, tuple[Any, Value]] = {}
        self._tasks: dict[tuple[int, bytes], int] = {}
        self._checked_calls: set[tuple[Any, ...]] = set()

    def build(self, root: Node) -> Program:
        self._visit(root)
        if root.uuid in self._writer.captured:
            # The last step's result goes to whoever waits for the graph, so it cannot be shared.
            self._visit(Node(values.same, (root,), {}, {}))
        for uuid in self._writer.captured & self._index_of.keys():
            self._graph.steps[self._index_of[uuid]].shared = -2 - int(uuid[-15:], 16)
        return Program(self._graph, self._writer.parts)

    def _visit(self, root: Node) -> None:
        # A stack of its own, since a graph may be far deeper than Python's.
        stack: list[Node | tuple[Node, list[_Argument]]] = [root]
        while stack:
            item = stack.pop()
            if isinstance(item, tuple):
                self._add_step(*item)
            elif item.uuid not in self._index_of:
                self._index_of[item.uuid] = -1
                arguments = [self._argument(item, x) for x in (*item.args, *item.kwargs.values())]
                stack.append((item, arguments))
                for argument in reversed(arguments):
                    stack += reversed(argument[1]) if isinstance(argument, tuple) else (argument,)

    def _add_step(self, node: Node, arguments: list[_Argument]) -> None:
        stored: list[int | Value] = []
        for argument in arguments:
            if isinstance(argument, tuple):
                value, nested = argument
                value.steps = tuple(map(self._index, nested))
                stored.append(value)
            else:
                stored.append(self._index(argument))
        if node.captured:
            self._writer.captured.add(node.uuid)
        self._index_of[node.uuid] = len(self._graph.steps)
        self._graph.steps.append(Step(self._task(node), stored, tuple(node.kwargs)))

    def _index(self, node: Node) -> int:
        if (index := self._index_of[node.uuid]) < 0:
            raise ValueError(f"The graph has a cycle: {_name(node.function)} depends on itself")
        return index

    def _argument(self, of: Node, argument: Any) -> _Argument:
        if isinstance(argument, self._nodes):
            if not isinstance(argument, self._inputs):
                return as_node(argument)
            return self._argument(of, self._input(argument))
        if id(argument) not in self._arguments:
            try:
                self._arguments[id(argument)] = argument, self._write(argument)
            except (TypeError, AttributeError, pickle.PicklingError) as error:
                problem = f"Cannot store an argument of {_name(of.function)}: {error}"
                raise TypeError(problem) from error
        return self._arguments[id(argument)][1]

    def _write(self, argument: Any) -> _Argument:
        if isinstance(argument, ray.ObjectRef):
            return self._writer.write_referent(argument), []
        nested: list[Node] = []

        def on_node(node: Any) -> tuple[Any, ...]:
            if isinstance(node, self._inputs):
                return values.same, (self._input(node),)
            nested.append(as_node(node))
            return values.result, (len(nested) - 1, nested[-1].nested_by_value)

        return self._writer.write(argument, on_node), nested

    def _input(self, node: Any) -> Any:
        args, kwargs = self._args, self._kwargs
        alone = len(args) == 1 and not kwargs
        if isinstance(node, ray.dag.InputNode):
            return args[0] if alone else ray.dag.DAGInputData(*args, **kwargs)
        key = node.key
        try:
            if isinstance(key, int):
                return args[key]
            if not alone:
                return kwargs[key]
            return args[0][key] if isinstance(args[0], Mapping) else getattr(args[0], key)
        except (LookupError, AttributeError):
            raise ValueError(f"The graph reads the input {key!r}, which was not given") from None

    def _task(self, node: Node) -> int:
        function = node.function
        key = id(function), cloudpickle.dumps(node.options) if node.options else b""
        if key not in self._tasks:
            self._tasks[key] = len(self._graph.tasks)
            self._graph.tasks.append(self._describe(function, dict(node.options)))
        if (call := (id(function), len(node.args), *node.kwargs)) not in self._checked_calls:
            self._checked_calls.add(call)
            try:
                inspect.signature(function).bind(*node.args, **node.kwargs)
            except TypeError as error:
                raise TypeError(f"{_name(function)}: {error}") from None
        return self._tasks[key]

    def _describe(self, function: Any, options: dict[str, Any]) -> Task:
        name, of_step = _name(function), step_options(options)
        if options.pop("num_returns", 1) not in (1, None) or inspect.isgeneratorfunction(function):
            raise ValueError(f"{name} has several results, and a step has one; return a tuple")
        if id(function) not in self._functions:
            try:
                self._functions[id(function)] = function, self._writer.write(function, as_part=True)
            except (TypeError, AttributeError, pickle.PicklingError) as error:
                raise TypeError(f"Cannot store the function {name}: {error}") from error
        max_retries, retry_on = (
            options.pop("max_retries", None),
            options.pop("retry_exceptions", ()),
        )
        classes = (Exception,) if retry_on is True else tuple(retry_on or ())
        options.pop(LABELS, None)
        options["name"] = options.get("name") or name.rpartition(".")[2]
        return Task(
            name=of_step.get("task_id", name),
            function=self._functions[id(function)][1],
            options=cloudpickle.dumps(options),
            max_retries=_DEFAULT_MAX_RETRIES if max_retries is None else max_retries,
            retry_on=self._writer.write(classes) if classes else None,
            catch=of_step.get("catch_exceptions", False),
            checkpoint=of_step.get("checkpoint", self._checkpoint),
            metadata=metadata_as_json(of_step.get("metadata")),
            sleep=of_step.get("sleep"),
        )


def _name(function: Any) -> str:
    named = function if hasattr(function, "__qualname__") else type(function)
    return re.sub(r"[<>]", "", f"{named.__module__}.{named.__qualname__}")
