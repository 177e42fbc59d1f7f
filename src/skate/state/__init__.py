"""Looking at a cluster from outside: for `util.state`, the commands and the dashboard."""

import importlib


def __getattr__(name: str) -> object:
    """Ray has an older module at this path, whose names some libraries still use."""
    return getattr(importlib.import_module("skate.compat").module("ray._private.state"), name)
