"""Population based training (Jaderberg et al., 2017).

At intervals, each of the worst trials goes on from the checkpoint of one of the best, with a
perturbed copy of its config.
"""

import math
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from skate.air.metrics import Metrics, flatten, lookup, not_reported
from skate.tune.experiment.trial import Trial
from skate.tune.schedulers.trial_scheduler import Controller, RankingScheduler
from skate.tune.search.sample import Categorical, Domain, seed_from
from skate.tune.trees import Config, copy_tree


@dataclass
class _Member:
    score: float | None = None
    perturbed_at: float = 0
    # With `synch`: it has finished this round.
    is_waiting: bool = False


class PopulationBasedTraining(RankingScheduler):
    def __init__(
        self,
        time_attr: str = "time_total_s",
        metric: str | None = None,
        mode: str | None = None,
        perturbation_interval: float = 60.0,
        burn_in_period: float = 0.0,
        hyperparam_mutations: Mapping[str, Any] | None = None,
        quantile_fraction: float = 0.25,
        resample_probability: float = 0.25,
        perturbation_factors: tuple[float, float] = (1.2, 0.8),
        custom_explore_fn: Callable[[Config], Config] | None = None,
        log_config: bool = True,
        require_attrs: bool = True,
        synch: bool = False,
    ) -> None:
        super().__init__(time_attr, metric, mode)
        self._mutations = hyperparam_mutations or {}
        if not self._mutations and not custom_explore_fn:
            raise ValueError("PBT needs hyperparam_mutations or a custom_explore_fn")
        for name, way in flatten(self._mutations).items():
            if not isinstance(way, list | tuple | Domain) and not callable(way):
                raise TypeError(f"{name} mutates by {way!r}; use a list, distribution or function")
        if not 0 <= quantile_fraction <= 0.5:
            raise ValueError(f"quantile_fraction is {quantile_fraction}; use 0 to 0.5")
        if not perturbation_interval > 0:
            raise ValueError(f"perturbation_interval is {perturbation_interval}; use more than 0")
        self._interval, self._burn_in = perturbation_interval, burn_in_period
        self._quantile, self._resample_probability = quantile_fraction, resample_probability
        self._factors, self._custom_explore = perturbation_factors, custom_explore_fn
        self._require_attrs, self._synch = require_attrs, synch
        self._rng = random.Random(seed_from(None))
        self._members: dict[str, _Member] = {}

    def on_trial_add(self, tune_controller: Controller, trial: Trial) -> None:
        if not tune_controller.source.is_blind:
            raise ValueError("PBT changes configs itself, so it cannot be used with a search_alg")
        self._members[trial.trial_id] = _Member()
        self._fill(trial.config, self._mutations)
        trial.note_parameters(flatten(self._mutations))

    def on_trial_result(self, tune_controller: Controller, trial: Trial, result: Metrics) -> str:
        if not (reading := self._read(result)):
            if self._require_attrs:
                missing = self._time_attr if self._metric in result else self._metric
                raise RuntimeError(f"{not_reported(missing, result)}. See require_attrs")
            return self.CONTINUE
        member, (time, score) = self._members[trial.trial_id], reading
        if time < self._burn_in or time - member.perturbed_at < self._interval:
            return self.CONTINUE
        member.score, member.perturbed_at, member.is_waiting = score, time, self._synch
        if self._synch:
            return self.PAUSE
        worst, best = self._quantiles(tune_controller)
        if trial in worst and best:
            self._exploit(tune_controller, trial, best)
            return self.NOOP
        tune_controller.save_trial(trial)
        return self.PAUSE if tune_controller.can_make_way(trial) else self.CONTINUE

    def on_trial_pause(self, tune_controller: Controller, trial: Trial) -> None:
        live = tune_controller.get_live_trials()
        if all(each.status == Trial.PAUSED and self._member(each).is_waiting for each in live):
            for each in live:
                self._member(each).is_waiting = False
            worst, best = self._quantiles(tune_controller)
            for each in worst if best else ():
                self._exploit(tune_controller, each, best)

    def on_trial_complete(self, tune_controller: Controller, trial: Trial, result: Metrics) -> None:
        self.on_trial_pause(tune_controller, trial)

    def on_trial_error(self, tune_controller: Controller, trial: Trial) -> None:
        self.on_trial_pause(tune_controller, trial)

    def on_trial_exploit(self, tune_controller: Controller, trial: Trial, donor: Trial) -> None:
        assert trial.resume_from
        time = lookup(trial.resume_from[1], self._time_attr) or 0
        self._members[trial.trial_id] = _Member(self._member(donor).score, time)

    def choose_trial_to_run(self, tune_controller: Controller) -> Trial | None:
        table = tune_controller.table
        # One that failed on its way to the end of a round is pending, and must get there again.
        ready = [*table.pending.values()]
        ready += (trial for trial in table.paused.values() if not self._member(trial).is_waiting)
        return min(ready, key=lambda trial: self._member(trial).perturbed_at, default=None)

    def explore(self, config: Config) -> Config:
        changed: Config = copy_tree(config)
        self._mutate(changed, self._mutations)
        if self._custom_explore and (changed := self._custom_explore(changed)) is None:
            raise ValueError("custom_explore_fn returned None; return the new config")
        return changed

    def _member(self, trial: Trial) -> _Member:
        return self._members[trial.trial_id]

    def _quantiles(self, tune_controller: Controller) -> tuple[list[Trial], list[Trial]]:
        """The worst trials, and those of the best that have something to give."""
        scores = {
            trial: score
            for trial in tune_controller.get_live_trials()
            if (score := self._member(trial).score) is not None
        }
        ranked = sorted(scores, key=scores.__getitem__)
        count = min(math.ceil(len(ranked) * self._quantile), len(ranked) // 2)
        best = ranked[len(ranked) - count :]
        return ranked[:count], [t for t in best if _can_give(t) and scores[t] > -math.inf]

    def _exploit(self, tune_controller: Controller, trial: Trial, best: list[Trial]) -> None:
        donor = self._rng.choice(best)
        tune_controller.exploit(trial, donor, self.explore(donor.config))

    def _fill(self, config: Config, mutations: Mapping[str, Any]) -> None:
        for name, way in mutations.items():
            if isinstance(way, dict):
                self._fill(config.setdefault(name, {}), way)
            elif name not in config:
                config[name] = self._draw(way)

    def _mutate(self, config: Config, mutations: Mapping[str, Any]) -> None:
        for name, way in mutations.items():
            value = config[name]
            options = way.categories if isinstance(way, Categorical) else way
            is_listed = isinstance(options, list | tuple)
            if isinstance(way, dict):
                self._mutate(value, way)
            elif self._rng.random() < self._resample_probability or (
                value not in options if is_listed else isinstance(value, str | bool)
            ):
                config[name] = self._draw(way)
            elif is_listed:
                neighbour = options.index(value) + self._rng.choice((-1, 1))
                config[name] = options[min(max(neighbour, 0), len(options) - 1)]
            else:
                scaled = value * self._rng.choice(self._factors)
                config[name] = round(scaled) if isinstance(value, int) else scaled

    def _draw(self, way: Any) -> Any:
        if isinstance(way, Domain):
            return way.draw(self._rng)
        return way() if callable(way) else self._rng.choice(way)


def _can_give(trial: Trial) -> bool:
    """Not a borrowed checkpoint: once scores stop rising, trials would pass it round for ever."""
    return trial.resume_from is not None and trial.resume_from[0] == trial.checkpoint
