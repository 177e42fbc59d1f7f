"""What passes between the driver and a trial's actor. The driver always speaks first."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from skate.air.checkpoint import Checkpoint
from skate.air.config import SyncConfig
from skate.air.metrics import Metrics
from skate.air.storage import Folder
from skate.tune.resources import PlacementGroupFactory
from skate.tune.trees import Config

# A result, the name of a stored checkpoint, or both.
Report = tuple[Metrics | None, str | None]

# The states in a reply.
RUNNING = "running"
RELEASING = "releasing"  # It only waits for others, so its CPU may go back to the cluster.
ENDED = "ended"
ENDED_UNCLEAN = "ended, but its code still runs"
FAILED = "failed"


@dataclass
class Rules:
    """The same for every trial of an experiment."""

    target: Any
    # Each is a reference to a list of the one value.
    parameters: dict[str, Any]
    run_folder: Folder
    # Appears in that folder when another driver has taken over.
    successor_mark: str
    # Where a trial starts that has no checkpoint of its own.
    first_checkpoint: Checkpoint | None
    # Whether a trial waits for the driver after each result. If not, results travel in batches.
    lockstep: bool
    stop_at: dict[str, float]
    checkpoint_frequency: int
    checkpoint_at_end: bool
    log_files: tuple[str, str] | None
    change_folder: bool
    sync: SyncConfig
    reuse: bool


class Assignment(NamedTuple):
    trial_id: str
    name: str
    config: Config
    folder_name: str
    resources: PlacementGroupFactory
    checkpoint: Checkpoint | None
    counters: Metrics
    next_checkpoint: int


class Reply(NamedTuple):
    state: str
    reports: list[Report]
