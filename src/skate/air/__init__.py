"""What Tune and Train share, under the names that `ray.air` gave it."""

import importlib
from typing import Any

from skate.air.checkpoint import Checkpoint
from skate.air.config import CheckpointConfig, FailureConfig, RunConfig
from skate.air.result import Result
from skate.alias.missing import missing_attribute

__all__ = ["Checkpoint", "CheckpointConfig", "FailureConfig", "Result", "RunConfig"]


def __getattr__(name: str) -> Any:
    if name == "ScalingConfig":
        return importlib.import_module("skate.train").ScalingConfig
    if name == "session":
        return importlib.import_module("skate.air.session")
    missing_attribute(__name__, name)
