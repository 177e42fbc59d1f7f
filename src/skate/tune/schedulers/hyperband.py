"""HyperBand (Li et al., 2018): brackets of trials, each halved when all have reached a milestone.

Trials pause at the milestones, so they need checkpoints, or else start again.
"""

import math
from dataclasses import dataclass, field

from skate.air.metrics import Metrics
from skate.tune.experiment.trial import Trial
from skate.tune.schedulers.trial_scheduler import Controller, RankingScheduler, check_halving


@dataclass
class _Bracket:
    vacancies: int
    milestone: float
    members: dict[str, Trial] = field(default_factory=dict)
    # Of the members that have reached the milestone.
    scores: dict[str, float] = field(default_factory=dict)


class HyperBandScheduler(RankingScheduler):
    def __init__(
        self,
        time_attr: str = "training_iteration",
        metric: str | None = None,
        mode: str | None = None,
        max_t: float = 81,
        reduction_factor: float = 3,
        stop_last_trials: bool = True,
    ) -> None:
        super().__init__(time_attr, metric, mode)
        check_halving(max_t, reduction_factor)
        self._max_t, self._factor = max_t, reduction_factor
        self._stop_last_trials = stop_last_trials
        self._kinds = max(round(math.log(max_t, reduction_factor)), 0) + 1
        self._brackets: list[_Bracket] = []
        self._bracket_of: dict[str, _Bracket] = {}

    def on_trial_add(self, tune_controller: Controller, trial: Trial) -> None:
        if not self._brackets or not self._brackets[-1].vacancies:
            halvings = len(self._brackets) % self._kinds
            size = math.ceil(self._kinds / (halvings + 1) * self._factor**halvings)
            self._brackets.append(_Bracket(size, self._max_t / self._factor**halvings))
        bracket = self._bracket_of[trial.trial_id] = self._brackets[-1]
        bracket.vacancies -= 1
        bracket.members[trial.trial_id] = trial

    def on_trial_result(self, tune_controller: Controller, trial: Trial, result: Metrics) -> str:
        bracket = self._bracket_of[trial.trial_id]
        if self._stop_last_trials and result.get(self._time_attr, 0) >= self._max_t:
            return self.STOP
        reading = self._read(result)
        is_last_round = math.isclose(bracket.milestone, self._max_t)
        if not reading or is_last_round or reading[0] < int(bracket.milestone):
            return self.CONTINUE
        bracket.scores[trial.trial_id] = reading[1]
        return self.PAUSE

    def on_trial_pause(self, tune_controller: Controller, trial: Trial) -> None:
        self._halve_if_due(tune_controller, self._bracket_of[trial.trial_id])

    def on_trial_complete(self, tune_controller: Controller, trial: Trial, result: Metrics) -> None:
        self.on_trial_error(tune_controller, trial)

    def on_trial_error(self, tune_controller: Controller, trial: Trial) -> None:
        bracket = self._bracket_of.pop(trial.trial_id)
        bracket.scores.pop(trial.trial_id, None)
        if bracket.members.pop(trial.trial_id, None):
            self._halve_if_due(tune_controller, bracket)

    def on_no_more_trials(self, tune_controller: Controller) -> None:
        for bracket in self._brackets[-1:]:
            bracket.vacancies = 0
            self._halve_if_due(tune_controller, bracket)

    def choose_trial_to_run(self, tune_controller: Controller) -> Trial | None:
        for trial in tune_controller.table.paused.values():
            if trial.trial_id not in self._bracket_of[trial.trial_id].scores:
                return trial
        return next(iter(tune_controller.table.pending.values()), None)

    def _halve_if_due(self, tune_controller: Controller, bracket: _Bracket) -> None:
        members, scores = bracket.members, bracket.scores
        if bracket.vacancies or not members or len(scores) < len(members):
            return
        if any(trial.status != Trial.PAUSED for trial in members.values()):
            return
        ranked = sorted(members, key=scores.__getitem__, reverse=True)
        losers = [members.pop(each) for each in ranked[math.ceil(len(ranked) / self._factor) :]]
        bracket.milestone *= self._factor
        scores.clear()
        for trial in losers:
            tune_controller.stop_trial(trial)
