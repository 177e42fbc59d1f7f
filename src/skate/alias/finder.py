"""The import hook that answers for `ray` and `ray.*` with skate's modules."""

from __future__ import annotations

import importlib
import sys

from skate.alias.missing import refuse_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from importlib.metadata import Distribution, DistributionFinder
    from types import CodeType, ModuleType
    from typing import Any


class RayFinder:
    """Goes first in `sys.meta_path`, so that it wins over an installed Ray."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] != "ray":
            return None
        from importlib.machinery import ModuleSpec, PathFinder

        own_name = "skate" + name.removeprefix("ray")
        loaded = sys.modules.get(own_name)
        own = loaded.__spec__ if loaded else PathFinder.find_spec(own_name, path)
        if own is None:
            if _compat().provides(name):
                return ModuleSpec(name, CompatLoader(), is_package=True)  # type: ignore[arg-type]
            refuse_import(name)
            return None
        loader: Any = SameModuleLoader(own.name)
        spec = ModuleSpec(name, loader, origin=own.origin)
        spec.submodule_search_locations = own.submodule_search_locations
        return spec

    def find_distributions(self, context: DistributionFinder.Context) -> list[Distribution]:
        # Installers list folders, and must see only what is really in them.
        if (context.name or "").lower() != "ray" or context.path is not sys.path:
            return []
        from skate.alias.metadata import RayDistribution

        return [RayDistribution()]


class CompatLoader:
    """Loads the private and legacy modules of Ray that `skate.compat` makes up."""

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        module: ModuleType = _compat().module(spec.name)
        return module

    def exec_module(self, module: ModuleType) -> None:
        """It is complete already."""


def _compat() -> ModuleType:
    # By name, since every layer imports the alias and `compat` is above them all.
    return importlib.import_module("skate.compat")


class SameModuleLoader:
    """Gives the import system a module of skate in place of a new one.

    The usual trick, swapping the entry in `sys.modules` while the module loads, is refused by
    `importlib.util.LazyLoader`.
    """

    _own_spec: ModuleSpec
    _own_loader: Any = None

    def __init__(self, own_name: str) -> None:
        self._own_name = own_name

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        __import__(self._own_name)
        module = sys.modules[self._own_name]
        assert module.__spec__ is not None
        self._own_spec, self._own_loader = module.__spec__, module.__loader__
        return module

    def exec_module(self, module: ModuleType) -> None:
        """Undo what the import system, or a lazy loader, did to a module that it took for new."""
        module.__class__ = type(sys)
        module.__spec__, module.__loader__ = self._own_spec, self._own_loader
        # Once `ray` is imported, `find_spec("ray")` returns this spec, and loading from it must
        # give the same module again.
        self._own_spec.loader = self  # type: ignore[assignment]

    def get_code(self, name: str) -> CodeType | None:
        """What `python -m ray.something` runs."""
        from importlib.machinery import SourceFileLoader
        from importlib.util import find_spec

        own = find_spec(self._own_name)
        assert own is not None and own.origin is not None
        return SourceFileLoader(own.name, own.origin).get_code(own.name)

    def __getattr__(self, name: str) -> Any:
        """Resource readers and debuggers ask a spec's loader for files and source."""
        return getattr(self._own_loader, name)
