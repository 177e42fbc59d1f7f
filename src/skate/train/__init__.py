"""Runs one training loop on a group of workers, and starts it again from its last checkpoint.

A trainer takes the settings, and its `run` drives a `worker_group` from the process that fits.
In each `worker`, the loop talks to the run through its `session`, in the words of `messages`.
"""

import importlib
from typing import Any

from skate.air import Checkpoint, CheckpointConfig, Result
from skate.alias.missing import missing_attribute
from skate.train.backend import BackendConfig
from skate.train.config import FailureConfig, RunConfig, ScalingConfig, UserCallback
from skate.train.errors import ControllerError, TrainingFailedError, WorkerGroupError
from skate.train.session import (
    CheckpointConsistencyMode,
    CheckpointUploadMode,
    ReportedCheckpoint,
    ReportedCheckpointStatus,
    TrainContext,
    get_all_reported_checkpoints,
    get_checkpoint,
    get_context,
    get_dataset_shard,
    report,
)

__all__ = [
    "BackendConfig",
    "Checkpoint",
    "CheckpointConfig",
    "CheckpointConsistencyMode",
    "CheckpointUploadMode",
    "ControllerError",
    "FailureConfig",
    "ReportedCheckpoint",
    "ReportedCheckpointStatus",
    "Result",
    "RunConfig",
    "ScalingConfig",
    "TrainContext",
    "TrainingFailedError",
    "UserCallback",
    "WorkerGroupError",
    "get_all_reported_checkpoints",
    "get_checkpoint",
    "get_context",
    "get_dataset_shard",
    "report",
]


def __getattr__(name: str) -> Any:
    if name in ("collective", "data_parallel_trainer", "torch"):
        return importlib.import_module(f"{__name__}.{name}")
    missing_attribute(__name__, name)
