"""A graph that is analysed once and executed often.

It runs as ordinary calls, which already go straight from the caller to each actor.
"""

from typing import Any

import skate
from skate.actor import ActorHandle
from skate.dag.class_node import PARENT_CLASS_NODE_KEY
from skate.dag.dag_node import DAGNode, Plan
from skate.dag.input_node import (
    DAGInputData,
    InputAttributeNode,
    check_one_input,
    input_of,
)


class CompiledDAG:
    def __init__(self, root: DAGNode) -> None:
        self._root = root
        # As in Ray, the actors of a compiled graph get their calls in the order of binding.
        self._plan = Plan(sorted(Plan([root]).nodes, key=lambda node: node._bind_index))
        check_one_input(self._plan)
        # And `[0]` is the first argument even if there is no other, and not a part of it.
        keys = {node.key for node in self._plan.nodes if isinstance(node, InputAttributeNode)}
        self._picks_first = keys == {0}
        self.is_teardown = False

    def execute(self, /, *args: Any, **kwargs: Any) -> Any:
        """Start the graph, and return a reference, or a list of them for a `MultiOutputNode`."""
        if self.is_teardown:
            raise RuntimeError("This compiled graph has been torn down; compile it again")
        dag_input = DAGInputData(*args, **kwargs) if self._picks_first else input_of(args, kwargs)
        return self._plan.run(self._root, dag_input)

    async def execute_async(self, /, *args: Any, **kwargs: Any) -> Any:
        """Like `execute`; await what it returns to get the value."""
        return self.execute(*args, **kwargs)

    def teardown(self, kill_actors: bool = False) -> None:
        """Refuse further executions. Those that have started finish, unless `kill_actors`."""
        self.is_teardown = True
        if kill_actors:
            for actor in {
                node._bound.other.get(PARENT_CLASS_NODE_KEY) for node in self._plan.nodes
            }:
                if isinstance(actor, ActorHandle):
                    skate.kill(actor)
