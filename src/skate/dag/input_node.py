"""The nodes that stand for the arguments of `execute`."""

from typing import Any, NoReturn, Self

from skate.dag.dag_node import Arguments, DAGNode, Plan


class DAGInputData:
    """The arguments of an execution, by position or by name."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self._args = args
        self._kwargs = kwargs

    def __getitem__(self, key: int | str) -> Any:
        try:
            return self._args[key] if isinstance(key, int) else self._kwargs[key]
        except LookupError as error:
            message = f"The graph reads the input {key!r}, which execute was not given"
            raise type(error)(message) from None


class InputNode(DAGNode):
    """The one argument of `execute`. `[key]` and `.name` pick a part of it, or one of several."""

    def __init__(self, *args: Any, input_type: object = None, **kwargs: Any) -> None:
        if args or kwargs:
            raise ValueError("InputNode takes no arguments; give the input to execute")
        super().__init__()

    def _run(self, arguments: Arguments, dag_input: Any) -> Any:
        return dag_input

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def __getitem__(self, key: int | str) -> "InputAttributeNode":
        if not isinstance(key, int | str):
            raise TypeError(f"An input's key is an int or a string, not {type(key).__name__}")
        return InputAttributeNode(self, key, "__getitem__")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            return super().__getattr__(name)
        return InputAttributeNode(self, name, "__getattr__")

    def __iter__(self) -> NoReturn:
        # Python would otherwise iterate through `__getitem__`, for ever.
        raise TypeError("An InputNode has no length yet; pick its parts with [0], [1] and so on")

    def __repr__(self) -> str:
        return "InputNode()"


class InputAttributeNode(DAGNode):
    def __init__(self, dag_input_node: InputNode, key: int | str, accessor_method: str) -> None:
        super().__init__(other_args_to_resolve={"dag_input_node": dag_input_node})
        self.key = key
        self._is_attribute = accessor_method == "__getattr__"

    def _run(self, arguments: Arguments, dag_input: Any) -> Any:
        if self._is_attribute and not isinstance(dag_input, DAGInputData):
            return getattr(dag_input, str(self.key))
        return dag_input[self.key]

    def __repr__(self) -> str:
        return f"InputAttributeNode({self.key!r})"


def input_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if len(args) == 1 and not kwargs else DAGInputData(*args, **kwargs)


def check_one_input(plan: Plan) -> None:
    if (count := sum(isinstance(node, InputNode) for node in plan.nodes)) > 1:
        raise ValueError(f"The graph has {count} InputNodes; use one, and pick parts with [key]")
