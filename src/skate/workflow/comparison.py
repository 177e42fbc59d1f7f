"""Says whether a stored graph is the one that a program has just built again.

Equal things often have unequal pickles: a set's order changes from one process to the next, and so
do line numbers from one edit to the next. So where the bytes differ, the objects are compared.
"""

import types
from collections.abc import Iterator
from typing import Any

import cloudpickle

from skate.workflow.nodes import Node
from skate.workflow.records import Graph, Parts, Task, Value
from skate.workflow.values import Reader

_ATOMS = (type(None), bool, int, str, bytes, bytearray)


class _Inert(Reader):
    """Loads descriptions in place of references and results."""

    def reference(self, part: str) -> Any:
        return "reference", self.read(Value(b"", (part,)))

    def result(self, step: int, by_value: bool) -> Any:
        return "result", step, by_value


def difference(old: Graph, new: Graph, parts: Parts) -> str | None:
    """Describe the first difference, if there is one."""
    if len(old.steps) != len(new.steps):
        return f"it has {len(old.steps)} steps, and this one has {len(new.steps)}"
    reader = _Inert(parts)

    def differ(a: int | Value | None, b: int | Value | None) -> bool:
        if a == b or not (isinstance(a, Value) and isinstance(b, Value)):
            return a != b
        return not alike(reader.read(a), reader.read(b))

    compared: set[tuple[int, int]] = set()
    for before, now in zip(old.steps, new.steps, strict=True):
        was, task = old.tasks[before.task], new.tasks[now.task]
        if (before.task, now.task) not in compared:
            compared.add((before.task, now.task))
            if was.name != task.name:
                return f"it has the step {was.name} where this one has {task.name}"
            if differ(was.function, task.function):
                return f"the code of {task.name}, or a value that it uses, has changed"
            if not alike(_options(was), _options(task)) or differ(was.retry_on, task.retry_on):
                return f"the options of {task.name} have changed"
        if (before.keywords, len(before.arguments)) != (now.keywords, len(now.arguments)) or any(
            map(differ, before.arguments, now.arguments)
        ):
            return f"the arguments of {task.name} have changed"
    return None


def _options(task: Task) -> tuple[Any, ...]:
    return cloudpickle.loads(task.options), task.max_retries, task.catch, task.checkpoint


def alike(first: Any, second: Any) -> bool:
    unchecked = [(first, second)]
    # It holds the pairs too, so that their ids are not used again.
    seen: dict[tuple[int, int], object] = {}
    while unchecked:
        a, b = pair = unchecked.pop()
        if a is b or (id(a), id(b)) in seen:
            continue
        if type(a) in _ATOMS or type(b) in _ATOMS:
            if type(a) is not type(b) or a != b:
                return False
            continue
        seen[id(a), id(b)] = pair
        of_a, of_b = _contents(a), _contents(b)
        if len(of_a) != len(of_b):
            return False
        unchecked += zip(of_a, of_b, strict=True)
    return True


def _contents(value: Any) -> list[Any]:
    """What makes a value what it is, in an order that does not depend on the process."""
    kind = type(value)
    if kind is float:
        return ["float", repr(value)]
    if kind in (list, tuple):
        return [kind.__name__, *value]
    if kind in (set, frozenset):
        return [kind.__name__, *sorted(value, key=repr)]
    if kind is dict:
        return ["dict", *sorted(value.items(), key=lambda item: repr(item[0]))]
    if kind is types.CodeType:
        return ["code", value.co_code, value.co_consts, value.co_names, value.co_varnames]
    if kind is types.ModuleType:
        return ["module", value.__name__]
    if kind is Node:
        return ["node", value.function, value.args, value.kwargs, value.options]
    if isinstance(value, type | types.FunctionType):
        return _contents_of_code(value)
    reduce = cloudpickle.Pickler.dispatch_table.get(kind)
    reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    return [list(item) if isinstance(item, Iterator) else item for item in reduced]


def _contents_of_code(code: Any) -> list[Any]:
    name = f"{code.__module__}.{code.__qualname__}"
    if isinstance(code, type):
        members = {key: value for key, value in vars(code).items() if _is_written(key, value)}
        return [name, code.__bases__, members]
    used = {key: value for key, value in code.__globals__.items() if not key.startswith("__")}
    return [name, code.__code__, code.__defaults__, code.__kwdefaults__, code.__closure__, used]


def _is_written(name: str, member: Any) -> bool:
    """False for the books that Python and libraries keep in a class, which may hold addresses."""
    is_special = name.startswith("__") or name == "_abc_impl"
    return not is_special or isinstance(member, types.FunctionType | classmethod | staticmethod)
