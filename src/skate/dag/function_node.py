"""A task in a graph."""

from collections.abc import Callable, Mapping
from typing import Any

from skate.dag.dag_node import Arguments, DAGNode
from skate.remote_function import RemoteFunction


class FunctionNode(DAGNode):
    def __init__(
        self,
        function: RemoteFunction[..., Any],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        options: Mapping[str, Any],
    ) -> None:
        super().__init__(args, kwargs, options)
        self._remote = function

    @property
    def _body(self) -> Callable[..., Any]:
        """The plain function."""
        return self._remote._function

    def _run(self, arguments: Arguments, dag_input: Any) -> Any:
        return self._remote.remote(*arguments.args, **arguments.kwargs)

    def __repr__(self) -> str:
        return f"FunctionNode({self._remote.__name__})"
