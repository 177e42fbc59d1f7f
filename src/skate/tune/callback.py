"""Hooks that run in the driver as an experiment goes on."""

from typing import Any

from skate.air.checkpoint import Checkpoint
from skate.air.metrics import Metrics
from skate.tune.experiment.trial import Trial


class Callback:
    """Every argument is passed by name. `iteration` counts the turns of the driver's loop."""

    def setup(self, **info: Any) -> None:
        """Gets `stop`, `num_samples` and `total_num_samples`."""

    def on_step_begin(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        pass

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        pass

    def on_trial_start(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        """Also when it goes on after a pause or a failure."""

    def on_trial_restore(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        """It was started from a checkpoint."""

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: Metrics, **info: Any
    ) -> None:
        """May add to `result`, which has not been logged yet."""

    def on_trial_save(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        pass

    def on_checkpoint(
        self, iteration: int, trials: list[Trial], trial: Trial, checkpoint: Checkpoint, **info: Any
    ) -> None:
        pass

    def on_trial_complete(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        pass

    def on_trial_recover(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        """It failed, and will be tried again."""

    def on_trial_error(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        """It failed for good."""

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        pass

    def get_state(self) -> Any:
        """What `set_state` is to get when the experiment is restored."""

    def set_state(self, state: Any) -> None:
        pass
