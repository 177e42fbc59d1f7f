"""The median stopping rule (Golovin et al., 2017, "Google Vizier")."""

import bisect
import itertools
import math
import statistics
from dataclasses import dataclass, field

from skate.air.metrics import Metrics
from skate.tune.experiment.trial import Trial
from skate.tune.schedulers.trial_scheduler import Controller, RankingScheduler

# Only the latest trials count, so that a result costs the same however long the search.
_MOST_COMPARED = 500


@dataclass
class _Curve:
    best: float = -math.inf
    paused_at: float = -math.inf
    is_condemned: bool = False
    # From the grace period on: each result's time, and the sum of the scores up to it.
    times: list[float] = field(default_factory=list)
    sums: list[float] = field(default_factory=list)

    def mean_until(self, time: float) -> float:
        count = bisect.bisect(self.times, time)
        return self.sums[count - 1] / count if count and self.times[-1] >= time else math.nan


class MedianStoppingRule(RankingScheduler):
    """Stops a trial whose best score is below the median of the others' running means.

    While there are too few others to compare with, a trial that can resume makes way for them.
    Without `hard_stop`, a poor trial is only put last.
    """

    def __init__(
        self,
        time_attr: str = "time_total_s",
        metric: str | None = None,
        mode: str | None = None,
        grace_period: float = 60.0,
        min_samples_required: int = 3,
        min_time_slice: float = 0,
        hard_stop: bool = True,
    ) -> None:
        super().__init__(time_attr, metric, mode)
        self._grace_period, self._time_slice = grace_period, min_time_slice
        self._least_samples = max(min_samples_required, 1)
        self._verdict = self.STOP if hard_stop else self.PAUSE
        self._curves: dict[str, _Curve] = {}

    def on_trial_result(self, tune_controller: Controller, trial: Trial, result: Metrics) -> str:
        curve = self._curves.setdefault(trial.trial_id, _Curve())
        if curve.is_condemned or not (reading := self._read(result)):
            return self.CONTINUE
        time, score = reading
        curve.best = max(curve.best, score)
        if time < self._grace_period:
            return self.CONTINUE
        # A trial that resumes from an earlier checkpoint repeats some results.
        del curve.sums[(kept := bisect.bisect_left(curve.times, time)) :], curve.times[kept:]
        curve.times.append(time)
        curve.sums.append(score + (curve.sums[-1] if kept else 0))
        latest = itertools.islice(reversed(self._curves.values()), _MOST_COMPARED)
        others = (other.mean_until(time) for other in latest if other is not curve)
        means = list(filter(math.isfinite, others))
        if len(means) >= self._least_samples:
            curve.is_condemned = curve.best < statistics.median(means)
            return self._verdict if curve.is_condemned else self.CONTINUE
        if time - curve.paused_at > self._time_slice and tune_controller.can_make_way(trial):
            curve.paused_at = time
            return self.PAUSE
        return self.CONTINUE
