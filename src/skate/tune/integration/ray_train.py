"""Passes the reports of a training run on to the trial that it runs in."""

from skate.air.checkpoint import Checkpoint
from skate.air.metrics import Metrics
from skate.train.config import TrainRunContext, UserCallback
from skate.tune import session

CHECKPOINT_PATH_KEY = "checkpoint_path"


class TuneReportCallback(UserCallback):
    """Reports rank 0's metrics, with the path of the checkpoint, which stays in Train's storage."""

    def __init__(self) -> None:
        if session.current is None:
            raise RuntimeError("TuneReportCallback must be made inside a Tune trial")

    def after_report(
        self, run_context: TrainRunContext, metrics: list[Metrics], checkpoint: Checkpoint | None
    ) -> None:
        session.report(metrics[0] | ({CHECKPOINT_PATH_KEY: checkpoint.path} if checkpoint else {}))
