"""Imports of the libraries that only an extra installs."""

import importlib
from types import ModuleType


def import_from_extra(module: str, extra: str) -> ModuleType:
    """Import `module`; if it is not installed, say which extra brings it and how to get that."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise  # The library is there but broken, which the extra would not mend.
        raise ModuleNotFoundError(
            f"{error.name} is not installed. It comes with skate's {extra!r} extra: "
            f'run `pip install ".[{extra}]"` in a checkout of skate',
            name=error.name,
        ) from None
