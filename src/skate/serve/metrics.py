"""`util.metrics` for use in a deployment: each is tagged with the replica that makes it."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from skate.engine import NAME
from skate.serve import context

_plain: Any = import_module(f"{NAME}.util.metrics")


class _OfReplica:
    _parameters: tuple[str, ...] = ("name", "description", "tag_keys")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._own_tags = context.replica.labels() if context.replica else {}
        named = dict(zip(self._parameters, args, strict=False)) | kwargs
        named["tag_keys"] = (*(named.get("tag_keys") or ()), *self._own_tags)
        super().__init__(**named)
        self.set_default_tags({})

    def set_default_tags(self, default_tags: Mapping[str, str]) -> Any:
        return super().set_default_tags({**default_tags, **self._own_tags})  # type: ignore[misc]


class Counter(_OfReplica, _plain.Counter):  # type: ignore[misc]
    pass


class Gauge(_OfReplica, _plain.Gauge):  # type: ignore[misc]
    pass


class Histogram(_OfReplica, _plain.Histogram):  # type: ignore[misc]
    _parameters = ("name", "description", "boundaries", "tag_keys")
