"""The core API as the libraries see it: skate's own, or Ray's with `SKATE_ENGINE=ray`.

A library that imports the core from here alone, and keeps to what both have, runs on either.
"""

import importlib
import os
import sys
from typing import TYPE_CHECKING


def _is_worker_of_ray() -> bool:
    """The workers of a Ray cluster do not inherit the variables of a driver that joins it."""
    ray = sys.modules.get("ray")
    # Under `skate run`, the module of that name is skate.
    if ray is None or ray.__name__ != "ray" or "ray._private.worker" not in sys.modules:
        return False
    return bool(ray.is_initialized() and ray.get_runtime_context().worker.mode == ray.WORKER_MODE)


NAME = os.environ.get("SKATE_ENGINE") or ("ray" if _is_worker_of_ray() else "skate")
if NAME not in ("skate", "ray"):
    raise ValueError(f"SKATE_ENGINE is {NAME!r}; use 'skate' or 'ray'")

if TYPE_CHECKING:
    import skate as ray
    from skate.experimental import internal_kv as kv
else:
    ray = importlib.import_module(NAME)
    kv = importlib.import_module(f"{NAME}.experimental.internal_kv")

__all__ = ["NAME", "kv", "ray"]
