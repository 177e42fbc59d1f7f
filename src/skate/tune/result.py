"""Names of the metrics that Tune adds or looks for."""

from skate.air.constants import TRAINING_ITERATION

DONE = "done"
SHOULD_CHECKPOINT = "should_checkpoint"
TIME_TOTAL_S = "time_total_s"
TIMESTEPS_TOTAL = "timesteps_total"
# What a trainable that returns or yields a bare number reports.
DEFAULT_METRIC = "_metric"

__all__ = [
    "DEFAULT_METRIC",
    "DONE",
    "SHOULD_CHECKPOINT",
    "TIMESTEPS_TOTAL",
    "TIME_TOTAL_S",
    "TRAINING_ITERATION",
]
