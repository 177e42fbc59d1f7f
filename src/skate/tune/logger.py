"""The base of users' loggers. Tune's own files are written whatever the callbacks are."""

from typing import Any

from skate.air.metrics import Metrics, flatten
from skate.tune.callback import Callback
from skate.tune.experiment.trial import Trial


class LoggerCallback(Callback):
    def log_trial_start(self, trial: Trial) -> None:
        pass

    def log_trial_restore(self, trial: Trial) -> None:
        pass

    def log_trial_save(self, trial: Trial) -> None:
        pass

    def log_trial_result(self, iteration: int, trial: Trial, result: Metrics) -> None:
        pass

    def log_trial_end(self, trial: Trial, failed: bool = False) -> None:
        pass

    def on_trial_start(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        self.log_trial_start(trial)

    def on_trial_restore(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        self.log_trial_restore(trial)

    def on_trial_save(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self.log_trial_save(trial)

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: Metrics, **info: Any
    ) -> None:
        self.log_trial_result(iteration, trial, result)

    def on_trial_complete(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        self.log_trial_end(trial, failed=False)

    def on_trial_error(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        self.log_trial_end(trial, failed=True)


# Programs that name these get what they ask for in any case.
JsonLoggerCallback = CSVLoggerCallback = TBXLoggerCallback = LoggerCallback


def pretty_print(result: Metrics, exclude: Any = ()) -> str:
    shown = {key: value for key, value in result.items() if key not in {"config", *(exclude or ())}}
    return "".join(f"{name}: {value}\n" for name, value in sorted(flatten(shown).items()))
