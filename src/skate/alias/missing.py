"""Errors for the parts of Ray that skate lacks.

They keep the types that Python would raise, so `hasattr`, `find_spec` and `except ImportError`
still work as tests for a feature.
"""

from __future__ import annotations

import sys

from skate.version import RAY_VERSION, __version__

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from types import ModuleType
    from typing import NoReturn


def missing_attribute(module: str, name: str) -> NoReturn:
    """Raise the error for a name that a package of skate does not have."""
    message = f"module {module!r} has no attribute {name!r}"
    if not name.startswith("__"):
        message += ": " + explanation(f"{module}.{name}")
        # `from package import name` drops this error, and next looks for a submodule.
        explain_missing_modules()
    raise AttributeError(message, name=name, obj=sys.modules.get(module))


def refuse_import(module: str) -> None:
    """Called by a finder that has no such module: fail an import, but let a mere search end."""
    # The frames above are the finder's, importlib's search, and whoever wanted the search.
    asker = sys._getframe(2).f_back
    if asker is not None and asker.f_code.co_name == "_find_and_load_unlocked":
        # `from package import name` hides the error if its `name` is the module that it tried.
        # It tries skate's spelling, even when the program says `ray`.
        raise ModuleNotFoundError(
            f"No module named {module!r}: {explanation(module)}", name=_as_ray(module)
        )


def explain_missing_modules() -> None:
    if _last_finder not in sys.meta_path:
        sys.meta_path.append(_last_finder)


class _LastFinder:
    """Is asked only for modules that no other finder has."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> None:
        if name.startswith("skate."):
            refuse_import(name)


_last_finder = _LastFinder()


def explanation(path: str) -> str:
    return (
        f"skate {__version__}, which stands in for Ray {RAY_VERSION} here, "
        f"does not provide {_as_ray(path)}"
    )


def _as_ray(path: str) -> str:
    return "ray." + path.partition(".")[2]
