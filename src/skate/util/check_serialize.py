"""Finding the part of a value that cannot be pickled."""

import contextlib
import dataclasses
import functools
import inspect
import io
from collections.abc import Iterator, Mapping
from typing import Any, TextIO

from skate import ObjectRef, cloudpickle
from skate.actor import ActorClass
from skate.objects.serialization import CUSTOM
from skate.remote_function import RemoteFunction


@dataclasses.dataclass(eq=False)
class FailureTuple:
    """An object that cannot be pickled, the names that lead to it, and what holds it."""

    obj: Any
    path: tuple[str, ...]
    parent: Any = dataclasses.field(repr=False)

    @property
    def name(self) -> str:
        return self.path[-1] if self.path else "unknown"


class _TrialPickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # The runtime has its own way for these, and a reference pickled here would never be freed.
        if type(value) is ObjectRef or type(value) in CUSTOM:
            return object, ()
        return super().reducer_override(value)


def inspect_serializability(
    base_obj: Any, name: str | None = None, depth: int = 3, print_file: TextIO | None = None
) -> tuple[bool, set[FailureTuple]]:
    """Print and return whether a value can be pickled, and the culprits up to `depth` levels in."""
    failures: set[FailureTuple] = set()
    title = name or getattr(base_obj, "__qualname__", None) or type(base_obj).__qualname__
    # Whether each value that was searched leads to a culprit, by id. The value keeps its id taken.
    searched: dict[int, tuple[bool, object]] = {}

    def search(value: Any, path: tuple[str, ...], parent: Any, levels: int) -> bool:
        if id(value) not in searched:
            searched[id(value)] = False, value
            try:
                _TrialPickler(io.BytesIO(), protocol=5).dump(value)
            except Exception as error:
                parts = _parts(value) if levels > 0 else ()
                found = [search(part, (*path, label), value, levels - 1) for label, part in parts]
                if not any(found):
                    failures.add(FailureTuple(value, path, parent))
                    where = " -> ".join(path if name else (title, *path))
                    print(f"Cannot pickle {where}: {error}", file=print_file)
                searched[id(value)] = True, value
        return searched[id(value)][0]

    search(base_obj, (name,) if name else (), None, depth)
    advice = "Create such objects where they are used, or see register_serializer."
    print(advice if failures else f"{title} can be pickled.", file=print_file)
    return not failures, failures


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if inspect.isfunction(value):
        yield from ((name, value.__globals__[name]) for name in _global_names(value))
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable is not set yet.
                yield name, cell.cell_contents
        parameters = inspect.signature(value, follow_wrapped=False).parameters
        yield from ((name, parameter.default) for name, parameter in parameters.items())
    elif inspect.ismethod(value):
        yield from (("__self__", value.__self__), ("__func__", value.__func__))
    elif isinstance(value, functools.partial):
        yield from (("func", value.func), *_parts(value.args), *value.keywords.items())
    elif isinstance(value, Mapping):
        yield from ((f"[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple | set | frozenset):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    elif isinstance(value, RemoteFunction | ActorClass):
        yield from _parts(value.__wrapped__)
    else:
        # Statically, so that no property runs.
        for name in dir(value):
            member = inspect.getattr_static(value, name, None)
            if inspect.ismemberdescriptor(member) and not isinstance(value, type):
                member = getattr(value, name, None)
            if isinstance(member, staticmethod | classmethod):
                member = member.__func__
            if inspect.isfunction(member) or not name.startswith("__"):
                yield name, member


def _global_names(function: Any) -> list[str]:
    codes = [function.__code__]
    for code in codes:  # Grows by the comprehensions and functions inside.
        codes += filter(inspect.iscode, code.co_consts)
    return [name for code in codes for name in code.co_names if name in function.__globals__]
