"""Asynchronous successive halving (Li et al., 2020, "A System for Massively Parallel
Hyperparameter Tuning"): at each rung, only a trial among the best seen there goes on.
"""

import bisect
import math
import random

from skate.air.config import check_count
from skate.air.metrics import Metrics
from skate.tune.experiment.trial import Trial
from skate.tune.schedulers.trial_scheduler import Controller, RankingScheduler, check_halving


class _Rung:
    def __init__(self, time: float) -> None:
        self.time = time
        self._scores: list[float] = []

    def admit(self, score: float, share: float) -> bool:
        """Note a score, and say whether it is in the best `share` of those before it."""
        scores, is_good = self._scores, True
        if scores:
            index, part = divmod((1 - share) * (len(scores) - 1), 1)
            low, high = scores[int(index)], scores[min(int(index) + 1, len(scores) - 1)]
            is_good = score >= (low if low == high or not part else low + part * (high - low))
        if score > -math.inf:
            bisect.insort(scores, score)
        return is_good


class AsyncHyperBandScheduler(RankingScheduler):
    def __init__(
        self,
        time_attr: str = "training_iteration",
        metric: str | None = None,
        mode: str | None = None,
        max_t: float = 100,
        grace_period: float = 1,
        reduction_factor: float = 4,
        brackets: int = 1,
        stop_last_trials: bool = True,
    ) -> None:
        super().__init__(time_attr, metric, mode)
        check_halving(max_t, reduction_factor)
        check_count("brackets", brackets, 1)
        if not 0 < grace_period <= max_t:
            raise ValueError(f"grace_period is {grace_period}; use more than 0, and at most max_t")
        self._max_t = max_t if stop_last_trials else math.inf
        self._share = 1 / reduction_factor
        times = [grace_period]
        while times[-1] * reduction_factor <= max_t:
            times.append(times[-1] * reduction_factor)
        self._brackets = [list(map(_Rung, times[skipped:])) for skipped in range(brackets)]
        # Seeded, so that a restored experiment's trials fall into the same brackets again.
        self._rng = random.Random(0)
        self._rungs_ahead: dict[str, list[_Rung]] = {}

    def on_trial_add(self, tune_controller: Controller, trial: Trial) -> None:
        weights = [math.exp(-skipped) for skipped in range(len(self._brackets))]
        self._rungs_ahead[trial.trial_id] = self._rng.choices(self._brackets, weights)[0]

    def on_trial_result(self, tune_controller: Controller, trial: Trial, result: Metrics) -> str:
        if result.get(self._time_attr, -math.inf) >= self._max_t:
            return self.STOP
        return self.CONTINUE if self._climb(trial, result) else self.STOP

    def on_trial_complete(self, tune_controller: Controller, trial: Trial, result: Metrics) -> None:
        self._climb(trial, result)
        del self._rungs_ahead[trial.trial_id]

    def _climb(self, trial: Trial, result: Metrics) -> bool:
        if not (reading := self._read(result)):
            return True
        time, score = reading
        ahead = self._rungs_ahead[trial.trial_id]
        reached = bisect.bisect(ahead, time, key=lambda rung: rung.time)
        self._rungs_ahead[trial.trial_id] = ahead[reached:]
        return not reached or ahead[reached - 1].admit(score, self._share)


ASHAScheduler = AsyncHyperBandScheduler
