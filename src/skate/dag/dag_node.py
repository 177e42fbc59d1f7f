"""What all nodes share, and the order in which a graph is visited.

A node knows only the nodes that it depends on. It is identified by a uuid that survives pickling,
so that a shared node stays one node in a graph that was sent elsewhere in pieces.
"""

import copy
import itertools
import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

from skate.dag.template import Template

if TYPE_CHECKING:
    from skate.dag.compiled_dag_node import CompiledDAG

T = TypeVar("T")

_bind_indices = itertools.count()


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # What a node depends on besides its call's arguments, such as its actor.
    other: dict[str, Any]


class DAGNode:
    """A call that has not been made. Its arguments may be, or contain, other nodes."""

    def __init__(
        self,
        args: Iterable[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        options: Mapping[str, Any] | None = None,
        other_args_to_resolve: Mapping[str, Any] | None = None,
    ) -> None:
        self._bound = Arguments(tuple(args), dict(kwargs or {}), dict(other_args_to_resolve or {}))
        self._bound_options = dict(options or {})
        self._stable_uuid = os.urandom(16).hex()
        self._bind_index = next(_bind_indices)

    def get_args(self) -> tuple[Any, ...]:
        return self._bound.args

    def get_kwargs(self) -> dict[str, Any]:
        return self._bound.kwargs.copy()

    def get_options(self) -> dict[str, Any]:
        return self._bound_options.copy()

    def get_other_args_to_resolve(self) -> dict[str, Any]:
        return self._bound.other.copy()

    def get_stable_uuid(self) -> str:
        return self._stable_uuid

    def execute(self, /, *args: Any, **kwargs: Any) -> Any:
        """Start every call of the graph once, and return this node's reference or actor handle."""
        from skate.dag.input_node import check_one_input, input_of

        plan = Plan([self])
        check_one_input(plan)
        return plan.run(self, input_of(args, kwargs))

    def experimental_compile(self, *, enable_asyncio: bool = False, **tuning: Any) -> "CompiledDAG":
        """Prepare the graph for repeated execution. Ray's settings for channels are ignored."""
        from skate.dag.compiled_dag_node import CompiledDAG

        if unknown := [name for name in tuning if not name.startswith("_")]:
            raise TypeError(f"experimental_compile has no argument {unknown[0]!r}")
        return CompiledDAG(self)

    def with_tensor_transport(self, *args: Any, **kwargs: Any) -> Self:
        """Change nothing: tensors travel like any other value."""
        return self

    def apply_recursive(self, fn: Callable[[Any], T]) -> T:
        """Call `fn` once for each node, dependencies first, and return its result for this one.

        It receives a copy of the node, with its own earlier results in place of the dependencies.
        """

        def visit(node: DAGNode, arguments: Arguments) -> T:
            twin = copy.copy(node)
            twin._bound = arguments
            return fn(twin)

        return Plan([self]).fold(self, visit)

    def _run(self, arguments: Arguments, dag_input: Any) -> Any:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        hint = "; run a graph with .execute()" if name in ("bind", "remote") else ""
        raise AttributeError(f"A {type(self).__name__} has no attribute {name!r}{hint}")


class Step:
    """A node, with the places of its dependencies in its arguments."""

    def __init__(self, node: DAGNode) -> None:
        self.node = node
        args, kwargs, other = node._bound
        values = (*args, *kwargs.values(), *other.values())
        self._templates = [Template(value, DAGNode) for value in values]
        self.dependencies = [found for template in self._templates for found in template.nodes]

    def arguments(self, replace: Callable[[DAGNode], Any]) -> Arguments:
        args, kwargs, other = self.node._bound
        values = (template.fill(replace) for template in self._templates)
        return Arguments(
            tuple(itertools.islice(values, len(args))),
            {name: next(values) for name in kwargs},
            {name: next(values) for name in other},
        )


class Plan:
    """The nodes that some roots need, each once and after its dependencies."""

    def __init__(self, roots: Iterable[DAGNode]) -> None:
        self.steps: list[Step] = []
        seen: set[str] = set()
        # A stack of its own, since a graph may be far deeper than Python's.
        stack: list[DAGNode | Step] = [*reversed(list(roots))]
        while stack:
            item = stack.pop()
            if isinstance(item, Step):
                self.steps.append(item)
            elif item._stable_uuid not in seen:
                seen.add(item._stable_uuid)
                step = Step(item)
                stack += [step, *reversed(step.dependencies)]

    @property
    def nodes(self) -> list[DAGNode]:
        return [step.node for step in self.steps]

    def fold(self, root: DAGNode, visit: Callable[[DAGNode, Arguments], T]) -> T:
        results: dict[str, T] = {}

        def result_of(node: DAGNode) -> T:
            if node._stable_uuid not in results:
                raise ValueError(f"The graph has a cycle: {node!r} depends on itself")
            return results[node._stable_uuid]

        for step in self.steps:
            results[step.node._stable_uuid] = visit(step.node, step.arguments(result_of))
        return result_of(root)

    def run(self, root: DAGNode, dag_input: Any) -> Any:
        return self.fold(root, lambda node, arguments: node._run(arguments, dag_input))
