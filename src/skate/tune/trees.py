"""Configs as trees: dicts, lists and tuples are branches, and all else is a leaf."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

Config = dict[str, Any]
Path = tuple[Any, ...]


def is_grid(value: object) -> bool:
    return type(value) is dict and len(value) == 1 and "grid_search" in value


def leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """A `grid_search` counts as a leaf."""
    if isinstance(tree, dict) and not is_grid(tree):
        for key, value in tree.items():
            yield from leaves(value, (*path, key))
    elif type(tree) in (list, tuple):
        for index, value in enumerate(tree):
            yield from leaves(value, (*path, index))
    else:
        yield path, tree


def map_leaves(tree: Any, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    if isinstance(tree, dict) and not is_grid(tree):
        changed = tree.copy()
        for key, value in tree.items():
            changed[key] = map_leaves(value, change, (*path, key))
        return changed
    if type(tree) in (list, tuple):
        return type(tree)(map_leaves(value, change, (*path, i)) for i, value in enumerate(tree))
    return change(path, tree)


def copy_tree(tree: Any) -> Any:
    """Copy the branches and share the leaves, which may be whole data sets."""
    return map_leaves(tree, lambda _, leaf: leaf)


def replace(tree: Any, values: Mapping[Path, Any]) -> Any:
    return map_leaves(tree, values.get)


def merge(base: Config, changes: Mapping[str, Any]) -> Config:
    merged = dict(base)
    for key, value in changes.items():
        old = base.get(key)
        both = isinstance(old, dict) and isinstance(value, dict) and not is_grid(old)
        merged[key] = merge(base[key], value) if both else value
    return merged


def nest(flat: Mapping[str, Any]) -> Config:
    """Turn `{"a/b": 1}` into `{"a": {"b": 1}}`."""
    tree: Config = {}
    for name, value in flat.items():
        *outer, last = name.split("/")
        branch = tree
        for key in outer:
            branch = branch.setdefault(key, {})
        branch[last] = value
    return tree


def name_of(path: Path) -> str:
    return "/".join(map(str, path))
