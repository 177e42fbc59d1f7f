"""Model-based search by HyperOpt's tree of Parzen estimators."""

import importlib
import math
import random
from collections.abc import Sequence
from typing import Any

from skate.air.metrics import Metrics, flatten, score
from skate.tune.search.model_based import ModelBasedSearcher
from skate.tune.search.sample import Categorical, Domain, Float, Integer, Normal, quantize
from skate.tune.trees import Config, Path, name_of


def _hyperopt() -> Any:
    return importlib.import_module("hyperopt")


class HyperOptSearch(ModelBasedSearcher):
    """`space` may also be made of HyperOpt's own expressions. Needs `pip install hyperopt`."""

    def __init__(
        self,
        space: Any = None,
        metric: str | None = None,
        mode: str | None = None,
        points_to_evaluate: Sequence[Config] | None = None,
        n_initial_points: int = 20,
        random_state_seed: int | None = None,
        gamma: float = 0.25,
    ) -> None:
        super().__init__(space, metric, mode)
        self._points = list(points_to_evaluate or ())
        self._settings = {"n_startup_jobs": n_initial_points, "gamma": gamma}
        self._rng = random.Random(random_state_seed)
        self._trials = _hyperopt().Trials()
        self._positions: dict[str, int] = {}

    def suggest(self, trial_id: str) -> Config:
        hyperopt, trials = _hyperopt(), self._trials
        domains = dict(self._domains())
        expressions = {name_of(path): _expression(path, each) for path, each in domains.items()}
        space = expressions or self._space
        [document] = hyperopt.tpe.suggest(
            trials.new_trial_ids(1),
            hyperopt.Domain(lambda _: None, space),
            trials,
            self._rng.getrandbits(31),
            **self._settings,
        )
        if self._points:
            self._impose(document["misc"], flatten(self._points.pop(0)), space)
        self._positions[trial_id] = len(trials.trials)
        trials.insert_trial_doc(document)
        trials.refresh()
        drawn = hyperopt.space_eval(space, hyperopt.base.spec_from_misc(document["misc"]))
        if not domains:
            return dict(drawn)
        return self._fill({path: _value(d, drawn[name_of(path)]) for path, d in domains.items()})

    def on_trial_complete(
        self, trial_id: str, result: Metrics | None = None, error: bool = False
    ) -> None:
        document = self._trials.trials[self._positions.pop(trial_id)]
        document["state"] = _hyperopt().JOB_STATE_DONE
        if values := self._outcome(result, error):
            document["result"] = {"status": "ok", "loss": -score(values[0], self._mode)}
        else:
            document["result"] = {"status": "fail"}
        self._trials.refresh()

    def _impose(self, drawn: dict[str, Any], point: Config, space: Any) -> None:
        """Put a given point in place of a suggested one. HyperOpt knows choices by position."""
        hyperopt = _hyperopt()
        choices = {name_of(p): d.categories for p, d in self._domains() if hasattr(d, "categories")}
        if not any(self._domains()):
            for node in hyperopt.pyll.dfs(hyperopt.pyll.as_apply(space)):
                if node.name == "switch" and node.pos_args[0].name == "hyperopt_param":
                    label = node.pos_args[0].pos_args[0].obj
                    choices[label] = [getattr(each, "obj", each) for each in node.pos_args[1:]]
        for name in point.keys() & drawn["vals"].keys():
            value = choices[name].index(point[name]) if name in choices else point[name]
            drawn["vals"][name], drawn["idxs"][name] = [value], [drawn["tid"]]


def _expression(path: Path, domain: Domain) -> Any:
    hp, name = _hyperopt().hp, name_of(path)
    match domain:
        case Categorical():
            return hp.choice(name, range(len(domain.categories)))
        case Normal(mean, sd):
            return hp.normal(name, mean, sd)
        case Float(lower, upper, log):
            pass
        case Integer(log=log, values=values):
            lower, upper = values[0], values[-1] + values.step
        case _:
            raise ValueError(f"HyperOpt has no distribution for {name}, which is {domain}")
    if log:
        return hp.loguniform(name, math.log(lower), math.log(upper))
    return hp.uniform(name, lower, upper)


def _value(domain: Domain, drawn: Any) -> Any:
    match domain:
        case Categorical():
            return domain.categories[drawn]
        case Integer(values=values):
            return min(max(int(drawn // values.step) * values.step, values[0]), values[-1])
        case Float(q=q) | Normal(q=q):
            return quantize(float(drawn), q)
