"""Actors, and calls of their methods, in a graph."""

from collections.abc import Mapping
from typing import Any

from skate.actor import ActorClass, ActorHandle
from skate.dag.dag_node import Arguments, DAGNode, Step
from skate.dag.input_node import InputNode

PARENT_CLASS_NODE_KEY = "parent_class_node"
PREV_CLASS_METHOD_CALL_KEY = "prev_class_method_call"


class ClassNode(DAGNode):
    """An actor that each execution of the graph creates anew."""

    def __init__(
        self,
        actor_class: ActorClass[Any],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        options: Mapping[str, Any],
    ) -> None:
        super().__init__(args, kwargs, options)
        self._remote = actor_class
        self._body = actor_class.__ray_actor_class__
        self._last_call: ClassMethodNode | None = None
        if any(isinstance(node, InputNode) for node in Step(self).dependencies):
            raise ValueError(
                f"An InputNode cannot be an argument of the constructor of {self._body.__name__}; "
                "pass it to a method"
            )

    def _run(self, arguments: Arguments, dag_input: Any) -> Any:
        return self._remote.remote(*arguments.args, **arguments.kwargs)

    def __getattr__(self, name: str) -> Any:
        # Pickle and copy look for special methods, some before there is any state.
        special = name.startswith("__") and name != "__call__"
        if special or not hasattr(vars(self).get("_body"), name):
            return super().__getattr__(name)
        return _UnboundMethod(self, name, {})

    def __repr__(self) -> str:
        return f"ClassNode({self._body.__name__})"


class _UnboundMethod:
    def __init__(self, actor: ClassNode, name: str, options: dict[str, Any]) -> None:
        self._actor = actor
        self._name = name
        self._options = options

    def options(self, **options: Any) -> "_UnboundMethod":
        return _UnboundMethod(self._actor, self._name, self._options | options)

    def bind(self, /, *args: Any, **kwargs: Any) -> "ClassMethodNode":
        # A call depends on the one bound before it, whose effect on the actor it must see.
        actor = self._actor
        other = {PARENT_CLASS_NODE_KEY: actor, PREV_CLASS_METHOD_CALL_KEY: actor._last_call}
        actor._last_call = ClassMethodNode(self._name, args, kwargs, self._options, other)
        return actor._last_call


class ClassMethodNode(DAGNode):
    """A call on a `ClassNode`, or on an actor that already exists."""

    def __init__(
        self,
        method_name: str,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        options: Mapping[str, Any],
        other_args_to_resolve: Mapping[str, Any],
    ) -> None:
        super().__init__(args, kwargs, options, other_args_to_resolve)
        self._method_name = method_name

    def get_method_name(self) -> str:
        return self._method_name

    def _run(self, arguments: Arguments, dag_input: Any) -> Any:
        method = getattr(arguments.other[PARENT_CLASS_NODE_KEY], self._method_name)
        if self._bound_options:
            method = method.options(**self._bound_options)
        return method.remote(*arguments.args, **arguments.kwargs)

    def __repr__(self) -> str:
        return f"ClassMethodNode({self._method_name})"


class _OneResult(ClassMethodNode):
    """One of the several results of a call."""

    def _run(self, arguments: Arguments, dag_input: Any) -> Any:
        results, index = arguments.args
        return results[index]


def bind_to_handle(
    actor: ActorHandle[Any],
    name: str,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    options: Mapping[str, Any],
) -> ClassMethodNode | tuple[ClassMethodNode, ...]:
    """Return the node of a call, or one for each result if it has several."""
    call = ClassMethodNode(name, args, kwargs, options, {PARENT_CLASS_NODE_KEY: actor})
    count = options.get("num_returns")
    if not isinstance(count, int) or count < 2:
        return call
    return tuple(_OneResult(name, (call, index), {}, {}, {}) for index in range(count))
