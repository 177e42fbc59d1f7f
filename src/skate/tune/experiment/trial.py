"""One config, and how far it has come."""

import math
from collections.abc import Iterable
from typing import Any

from skate.air.checkpoint import Checkpoint
from skate.air.config import CheckpointConfig
from skate.air.metrics import Metrics, flatten
from skate.air.retention import Retention, Saved
from skate.air.storage import Folder
from skate.tune.trees import Config

CHECKPOINT_PREFIX = "checkpoint_"


class Trial:
    PENDING = "PENDING"
    RUNNING = "RUNNING"
    PAUSED = "PAUSED"
    TERMINATED = "TERMINATED"
    ERROR = "ERROR"

    folder: Folder
    # Where the driver writes this trial's logs. It is `path`, unless that is a URL.
    local_path: str

    def __init__(
        self,
        trial_id: str,
        trainable_name: str,
        config: Config,
        evaluated_params: dict[str, Any],
        checkpoint_config: CheckpointConfig,
    ) -> None:
        self.trial_id = trial_id
        self.trainable_name = trainable_name
        self.name = f"{trainable_name}_{trial_id}"
        self.experiment_tag = ""
        self.config = config
        self.evaluated_params = evaluated_params
        self.status = self.PENDING
        # What the scheduler or stopper wants of a running trial, once it next reports.
        self.order: str | None = None
        # Where it had been stopped, if it has to run again to get its final checkpoint.
        self.last_iteration = math.inf
        self.last_result: Metrics = {}
        self.retention = Retention(checkpoint_config)
        # Its own latest checkpoint, or the one that it was told to exploit.
        self.resume_from: Saved | None = None
        self.next_checkpoint = 0
        self.num_failures = 0
        self.num_lost_nodes = 0
        self.tracebacks: list[str] = []
        self.pickled_error = b""

    @property
    def checkpoint(self) -> Checkpoint | None:
        return self.retention.latest[0] if self.retention.latest else None

    @property
    def path(self) -> str:
        return self.folder.path

    @property
    def logdir(self) -> str:
        return self.local_path

    def is_finished(self) -> bool:
        return self.status in (self.TERMINATED, self.ERROR)

    def note_parameters(self, names: Iterable[str]) -> None:
        """Count these among the searched parameters, at the values that the config now has."""
        flat = flatten(self.config)
        self.evaluated_params = self.evaluated_params | {n: flat[n] for n in names if n in flat}

    def __repr__(self) -> str:
        return self.name


def checkpoint_name(number: int) -> str:
    return f"{CHECKPOINT_PREFIX}{number:06d}"


def checkpoint_number(name: str) -> int:
    """Or -1, for one that was not named by Tune."""
    digits = name.removeprefix(CHECKPOINT_PREFIX)
    return int(digits) if digits.isdecimal() else -1
