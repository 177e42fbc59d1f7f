"""`ray.air.session`, the old spelling of Train's functions, which also work in a Tune trial."""

import importlib
from typing import Any

from skate.alias.missing import missing_attribute

_FUNCTIONS = ("report", "get_checkpoint", "get_dataset_shard")


def __getattr__(name: str) -> Any:
    if name not in _FUNCTIONS and not name.startswith("get_"):
        missing_attribute(__name__, name)

    def call(*args: Any, **kwargs: Any) -> Any:
        in_trial = importlib.import_module("skate.tune.session").current is not None
        library = importlib.import_module("skate.tune" if in_trial else "skate.train")
        owner = library if name in _FUNCTIONS else library.get_context()
        return getattr(owner, name)(*args, **kwargs)

    return call
