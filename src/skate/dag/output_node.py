"""The end of a graph that has several results."""

from collections.abc import Sequence
from typing import Any

from skate.dag.dag_node import Arguments, DAGNode


class MultiOutputNode(DAGNode):
    """Executes to a list with the result of each of its nodes."""

    def __init__(self, args: Sequence[DAGNode]) -> None:
        if not isinstance(args, list | tuple):
            raise ValueError(f"MultiOutputNode takes a list of nodes, not a {type(args).__name__}")
        super().__init__(args)

    def _run(self, arguments: Arguments, dag_input: Any) -> Any:
        return list(arguments.args)

    def __repr__(self) -> str:
        return f"MultiOutputNode({len(self.get_args())} nodes)"
