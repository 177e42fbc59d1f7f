"""The core API as the libraries see it: skate's own, or Ray's with `SKATE_ENGINE=ray`.

A library that imports the core from here alone, and keeps to what both have, runs on either.
"""

import importlib
import os
from typing import TYPE_CHECKING

NAME = os.environ.get("SKATE_ENGINE") or "skate"
if NAME not in ("skate", "ray"):
    raise ValueError(f"SKATE_ENGINE is {NAME!r}; use 'skate' or 'ray'")

if TYPE_CHECKING:
    import skate as ray
    from skate.experimental import internal_kv as kv
else:
    ray = importlib.import_module(NAME)
    kv = importlib.import_module(f"{NAME}.experimental.internal_kv")

__all__ = ["NAME", "kv", "ray"]
