"""The table of trials that a running experiment shows."""

import heapq
import itertools
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from skate.air.constants import AUTOMATIC_METRICS
from skate.air.metrics import flatten, lookup, score
from skate.tables import table
from skate.tune.experiment.trial import Trial

Columns = Sequence[str] | Mapping[str, str] | None

_SHOWN_FIRST = (Trial.RUNNING, Trial.ERROR, Trial.PAUSED, Trial.TERMINATED, Trial.PENDING)
_PROGRESS = {"training_iteration": "iter", "time_total_s": "time (s)"}


class ProgressReporter:
    """Asked about once a second, and at the end."""

    def should_report(self, trials: list[Trial], done: bool = False) -> bool:
        raise NotImplementedError

    def report(self, trials: list[Trial], done: bool, *sys_info: Any) -> None:
        raise NotImplementedError


class CLIReporter(ProgressReporter):
    """Columns are lists of names, or dicts from name to heading; by default, the first few."""

    def __init__(
        self,
        *,
        metric_columns: Columns = None,
        parameter_columns: Columns = None,
        total_samples: int | None = None,
        max_progress_rows: int = 20,
        max_error_rows: int = 20,
        max_column_length: int = 20,
        max_report_frequency: float = 5,
        infer_limit: int = 3,
        print_intermediate_tables: bool | None = None,
        metric: str | None = None,
        mode: str | None = None,
        sort_by_metric: bool = False,
    ) -> None:
        self._metrics, self._parameters = _headings(metric_columns), _headings(parameter_columns)
        self._rows, self._width, self._inferred = max_progress_rows, max_column_length, infer_limit
        self._period = float("inf") if print_intermediate_tables is False else max_report_frequency
        self._reported_at = time.monotonic()
        self._sorts = sort_by_metric
        self.metric, self.mode, self.total_samples = metric, mode, total_samples

    def add_metric_column(self, metric: str, representation: str | None = None) -> None:
        self._metrics[metric] = representation or metric

    def add_parameter_column(self, parameter: str, representation: str | None = None) -> None:
        self._parameters[parameter] = representation or parameter

    def should_report(self, trials: list[Trial], done: bool = False) -> bool:
        return done or time.monotonic() - self._reported_at > self._period

    def report(self, trials: list[Trial], done: bool, *sys_info: Any) -> None:
        self._reported_at = time.monotonic()
        print(self.render(trials), flush=True)

    def render(self, trials: list[Trial]) -> str:
        counts = Counter(trial.status for trial in trials)
        states = ", ".join(f"{n} {state.lower()}" for state, n in counts.items())
        total = f" of {self.total_samples}" if self.total_samples else ""
        lines = [f"Trials: {len(trials)}{total} ({states or 'none yet'})"]
        shown = self._choose(trials)
        if shown:
            lines.append(self._table(shown))
        if len(trials) > len(shown):
            lines.append(f"... and {len(trials) - len(shown)} more")
        best = max(trials, key=self._score, default=None)
        if best and self._score(best) > -float("inf"):
            lines.append(f"Best: {self.describe(best)}")
        return "\n".join(lines)

    def describe(self, trial: Trial) -> str:
        """One line, with the trial's metrics and parameters."""
        result, config = trial.last_result, trial.evaluated_params
        values = [(name, lookup(result, name)) for name in self._metric_names([trial])]
        pairs = (f"{name}={self._cell(value)}" for name, value in (*values, *config.items()))
        return table([[trial.name, *pairs]])

    def _choose(self, trials: list[Trial]) -> list[Trial]:
        if self._sorts:
            return heapq.nlargest(self._rows, trials, key=self._score)
        chosen = heapq.nsmallest(
            self._rows, trials, key=lambda t: (_SHOWN_FIRST.index(t.status), -self._score(t))
        )
        return sorted(chosen, key=lambda trial: trial.trial_id)

    def _table(self, trials: list[Trial]) -> str:
        searched = dict.fromkeys(name for trial in trials for name in trial.evaluated_params)
        parameters = self._parameters or _headings([*searched][: 2 * self._inferred])
        metrics = self._metrics or _headings(self._metric_names(trials)) | _PROGRESS
        rows = [
            [
                trial.name.removeprefix(f"{trial.trainable_name}_"),
                trial.status,
                *(self._cell(lookup(trial.last_result, name)) for name in metrics),
                *(self._cell(_parameter(trial, name)) for name in parameters),
            ]
            for trial in trials
        ]
        return table(rows, ["trial", "status", *metrics.values(), *parameters.values()])

    def _metric_names(self, trials: list[Trial]) -> list[str]:
        found = (name for trial in trials for name in charted(trial.last_result))
        names = dict.fromkeys(itertools.chain([self.metric] if self.metric else [], found))
        return [*names][: self._inferred + 1]

    def _score(self, trial: Trial) -> float:
        is_ranked = self.metric and self.mode
        return score(lookup(trial.last_result, self.metric or "") if is_ranked else None, self.mode)

    def _cell(self, value: Any) -> str:
        if value is None:
            return ""
        text = f"{value:.5g}" if isinstance(value, float) else str(value)
        return text if len(text) <= self._width else text[: self._width - 3] + "..."


JupyterNotebookReporter = CLIReporter


def charted(result: Mapping[str, Any]) -> dict[str, Any]:
    """The numbers that the trial itself reported."""
    own = {name: value for name, value in result.items() if name not in AUTOMATIC_METRICS}
    return {name: v for name, v in flatten(own).items() if isinstance(v, float | int | Real)}


def _parameter(trial: Trial, name: str) -> Any:
    return trial.evaluated_params.get(name, lookup(trial.config, name))


def _headings(columns: Columns) -> dict[str, str]:
    return dict(columns) if isinstance(columns, Mapping) else {name: name for name in columns or ()}
