"""The interface of a scheduler.

A scheduler sees trials and results, and starts nothing itself. It is stored only as it was at the
start: a restored experiment shows it the same events again, and meanwhile ignores its answers.
"""

from typing import TYPE_CHECKING, Any, TypeAlias

from skate.air.metrics import Metrics, score
from skate.tune.experiment.trial import Trial
from skate.tune.objective import Objective

if TYPE_CHECKING:
    from skate.tune.experiment.experiment import Experiment

Controller: TypeAlias = "Experiment"


class TrialScheduler(Objective):
    CONTINUE = "CONTINUE"
    PAUSE = "PAUSE"
    STOP = "STOP"
    NOOP = "NOOP"

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        self._adopt(metric, mode)
        return True

    def on_trial_add(self, tune_controller: Controller, trial: Trial) -> None:
        pass

    def on_trial_result(self, tune_controller: Controller, trial: Trial, result: Metrics) -> str:
        """`result` is flat. The trial waits for the answer."""
        return self.CONTINUE

    def on_trial_pause(self, tune_controller: Controller, trial: Trial) -> None:
        """It has saved its checkpoint, and given up its resources."""

    def on_trial_exploit(self, tune_controller: Controller, trial: Trial, donor: Trial) -> None:
        pass

    def on_trial_complete(self, tune_controller: Controller, trial: Trial, result: Metrics) -> None:
        pass

    def on_trial_error(self, tune_controller: Controller, trial: Trial) -> None:
        pass

    def on_no_more_trials(self, tune_controller: Controller) -> None:
        """No trial will be added, at least until some have ended."""

    def choose_trial_to_run(self, tune_controller: Controller) -> Trial | None:
        table = tune_controller.table
        return next(iter((table.pending or table.paused).values()), None)


class FIFOScheduler(TrialScheduler):
    """Runs every trial to its end, in order."""


class RankingScheduler(FIFOScheduler):
    """The base of those that compare trials' scores at equal times."""

    def __init__(self, time_attr: str, metric: str | None, mode: str | None) -> None:
        super().__init__(metric, mode)
        self._time_attr = time_attr

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        self._adopt(metric, mode)
        self._require()
        return True

    def _read(self, result: Metrics) -> tuple[float, float] | None:
        """The time and the score of a result that has both."""
        if self._time_attr not in result or self._metric not in result:
            return None
        return result[self._time_attr], score(result[self._metric], self._mode)


def check_halving(max_t: float, reduction_factor: float) -> None:
    if not max_t > 0:
        raise ValueError(f"max_t is {max_t}; use a positive number")
    if not reduction_factor > 1:
        raise ValueError(f"reduction_factor is {reduction_factor}; use a number above 1")
