"""What `Tuner.fit` returns: a `Result` for each trial."""

from collections.abc import Sequence
from typing import Any

from skate.air.metrics import flatten, not_reported
from skate.air.result import Result
from skate.tune.analysis import ExperimentAnalysis, result_of
from skate.tune.experiment.trial import Trial


class ResultGrid(Sequence[Result]):
    def __init__(self, experiment_analysis: ExperimentAnalysis) -> None:
        self._experiment_analysis = experiment_analysis
        self._trials = experiment_analysis.trials
        self._results = list(map(result_of, self._trials))

    @property
    def experiment_path(self) -> str:
        return self._experiment_analysis.experiment_path

    @property
    def filesystem(self) -> Any:
        return self._experiment_analysis.folder.filesystem

    @property
    def errors(self) -> list[BaseException]:
        return [result.error for result in self._results if result.error is not None]

    @property
    def num_errors(self) -> int:
        return sum(trial.status == Trial.ERROR for trial in self._trials)

    @property
    def num_terminated(self) -> int:
        return sum(trial.status == Trial.TERMINATED for trial in self._trials)

    def get_best_result(
        self,
        metric: str | None = None,
        mode: str | None = None,
        scope: str = "last",
        filter_nan_and_inf: bool = True,
    ) -> Result:
        analysis = self._experiment_analysis
        if best := analysis.get_best_trial(metric, mode, scope, filter_nan_and_inf):
            return self._results[self._trials.index(best)]
        metric = str(metric or analysis.default_metric)
        seen = {name for trial in self._trials for name in flatten(trial.last_result)}
        reason = f"{metric!r} is never finite" if metric in seen else not_reported(metric, seen)
        failed = f" ({self.num_errors} of {len(self)} trials failed)" if self.num_errors else ""
        raise RuntimeError(f"There is no best trial{failed}. {reason}")

    def get_dataframe(
        self, filter_metric: str | None = None, filter_mode: str | None = None
    ) -> Any:
        return self._experiment_analysis.dataframe(filter_metric, filter_mode)

    def __len__(self) -> int:
        return len(self._results)

    def __getitem__(self, index: Any) -> Any:
        return self._results[index]

    def __repr__(self) -> str:
        return "ResultGrid<[\n" + "".join(f"  {result},\n" for result in self._results) + "]>"
