"""An experiment's results, trial by trial: what `run` returns, and what `ResultGrid` is made of."""

import functools
import math
from typing import Any, Self

from skate.air.checkpoint import Checkpoint
from skate.air.metrics import Metrics, check_mode, flatten, lookup, score
from skate.air.result import Result, dataframe, load_error, read_history
from skate.air.storage import PathLike
from skate.tune.experiment.store import RunStore
from skate.tune.experiment.table import Table
from skate.tune.experiment.trial import Trial
from skate.tune.trees import Config

# For each scope that averages, over how many results; 0 is all.
_WINDOWS = {"last": 1, "avg": 0, "last-5-avg": 5, "last-10-avg": 10}


class ExperimentAnalysis:
    def __init__(
        self,
        experiment_checkpoint_path: PathLike,
        *,
        storage_filesystem: Any = None,
        default_metric: str | None = None,
        default_mode: str | None = None,
    ) -> None:
        store = RunStore.find(experiment_checkpoint_path, storage_filesystem)
        self._show(store, store.read_table())
        self.default_metric: str | None = default_metric or store.manifest["metric"]
        self.default_mode: str | None = default_mode or store.manifest["mode"]

    @classmethod
    def of(cls, store: RunStore, table: Table) -> Self:
        analysis = cls.__new__(cls)
        analysis._show(store, table)
        return analysis

    def _show(self, store: RunStore, table: Table) -> None:
        self.trials = table.trials
        self.folder = table.folder
        self.experiment_path = table.folder.path
        self.default_metric, self.default_mode = store.manifest["metric"], store.manifest["mode"]

    def get_best_trial(
        self,
        metric: str | None = None,
        mode: str | None = None,
        scope: str = "last",
        filter_nan_and_inf: bool = True,
    ) -> Trial | None:
        """NaN never wins. Without the filter, an infinite value may."""
        if len(self.trials) == 1 and not (metric or self.default_metric):
            return self.trials[0]
        metric, mode = self._objective(metric, mode)
        if scope != "all" and scope not in _WINDOWS:
            raise ValueError(f"scope is {scope!r}; use 'all' or one of {', '.join(_WINDOWS)}")
        scores = {trial: _score_in(scope, trial, metric, mode) for trial in self.trials}
        highest = math.inf if filter_nan_and_inf else None
        fit = [trial for trial, value in scores.items() if -math.inf < value != highest]
        return max(fit, key=scores.__getitem__, default=None)

    def get_best_config(
        self, metric: str | None = None, mode: str | None = None, scope: str = "last"
    ) -> Config | None:
        trial = self.get_best_trial(metric, mode, scope)
        return trial.config if trial else None

    def get_best_checkpoint(
        self, trial: Trial, metric: str | None = None, mode: str | None = None
    ) -> Checkpoint | None:
        metric, mode = self._objective(metric or self.default_metric or "training_iteration", mode)
        return result_of(trial).get_best_checkpoint(metric, mode) if trial.checkpoint else None

    def get_last_checkpoint(
        self, trial: Trial | None = None, metric: str = "training_iteration", mode: str = "max"
    ) -> Checkpoint | None:
        trial = trial or self.get_best_trial(metric, mode)
        return trial.checkpoint if trial else None

    def get_all_configs(self, prefix: bool = False) -> dict[str, Config]:
        return {
            t.trial_id: flatten(t.config, "config/") if prefix else t.config for t in self.trials
        }

    def dataframe(self, metric: str | None = None, mode: str | None = None) -> Any:
        """A row for each trial: its last result, or given a metric and a mode, its best."""
        if mode:
            metric, mode = self._objective(metric, mode)

        def chosen(trial: Trial) -> Metrics:
            if not metric or not mode:
                return trial.last_result
            history = read_history(trial.folder)[::-1] or [trial.last_result]
            return max(history, key=lambda result: score(lookup(result, metric), mode))

        reported = [trial for trial in self.trials if trial.last_result]
        return dataframe(
            [{**chosen(t), "config": t.config, "logdir": t.trial_id} for t in reported]
        )

    @property
    def best_trial(self) -> Trial:
        if trial := self.get_best_trial():
            return trial
        raise ValueError(f"No trial has reported a finite {self.default_metric!r}")

    @property
    def best_config(self) -> Config:
        return self.best_trial.config

    @property
    def best_result(self) -> Metrics:
        return self.best_trial.last_result

    @property
    def best_checkpoint(self) -> Checkpoint | None:
        return self.get_best_checkpoint(self.best_trial)

    @property
    def best_dataframe(self) -> Any:
        return result_of(self.best_trial).metrics_dataframe

    @property
    def best_result_df(self) -> Any:
        return self.results_df.loc[[self.best_trial.trial_id]]

    @property
    def results(self) -> dict[str, Metrics]:
        return {trial.trial_id: trial.last_result for trial in self.trials}

    @property
    def results_df(self) -> Any:
        rows = [{**trial.last_result, "trial_id": trial.trial_id} for trial in self.trials]
        return dataframe(rows).set_index("trial_id")

    @functools.cached_property
    def trial_dataframes(self) -> dict[str, Any]:
        return {trial.trial_id: dataframe(read_history(trial.folder)) for trial in self.trials}

    def _objective(self, metric: str | None, mode: str | None) -> tuple[str, str]:
        metric, mode = metric or self.default_metric, mode or self.default_mode
        if not metric or not mode:
            raise ValueError("Give a metric and a mode, here or to the experiment")
        check_mode(mode)
        return metric, mode


def result_of(trial: Trial) -> Result:
    has_failed = trial.status == Trial.ERROR
    error = load_error(trial.pickled_error, trial.tracebacks[-1]) if has_failed else None
    metrics = {"trial_id": trial.trial_id, "config": trial.config, **trial.last_result}
    return Result(metrics, trial.checkpoint, error, trial.folder, None, trial.retention.best)


def _score_in(scope: str, trial: Trial, metric: str, mode: str) -> float:
    if scope == "last" and (last := lookup(trial.last_result, metric)) is not None:
        return score(last, mode)
    values = (lookup(result, metric) for result in read_history(trial.folder))
    scores = [score(value, mode) for value in values if value is not None]
    if not scores or scope == "all":
        return max(scores, default=-math.inf)
    window = scores[-_WINDOWS[scope] :]
    return sum(window) / len(window)
