"""What an experiment searches for, and how."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from skate.air.config import check_count
from skate.air.metrics import check_mode


@dataclass
class TuneConfig:
    mode: str | None = None
    metric: str | None = None
    search_alg: Any = None
    scheduler: Any = None
    # -1 goes on until something stops the experiment.
    num_samples: int = 1
    max_concurrent_trials: int | None = None
    time_budget_s: float | timedelta | None = None
    reuse_actors: bool = False
    trial_name_creator: Callable[[Any], str] | None = None
    trial_dirname_creator: Callable[[Any], str] | None = None

    def __post_init__(self) -> None:
        if self.mode is not None:
            check_mode(self.mode)
        if self.metric is not None and not isinstance(self.metric, str):
            raise ValueError(f"metric is {self.metric!r}; give several to the searcher instead")
        check_count("num_samples", self.num_samples, -1)
        check_count("max_concurrent_trials", self.max_concurrent_trials or 0, 0)
