"""Model-based search by Optuna's samplers."""

from collections.abc import Sequence
from typing import Any

from skate.air.metrics import Metrics, flatten
from skate.extras import import_from_extra
from skate.tune.objective import as_list
from skate.tune.search.model_based import ModelBasedSearcher
from skate.tune.search.sample import Categorical, Domain, Float, Integer, quantize
from skate.tune.trees import Config, Path, leaves, name_of, nest


def _optuna() -> Any:
    return import_from_extra("optuna", "tune")


class OptunaSearch(ModelBasedSearcher):
    """`space` may also be a dict of Optuna's distributions, or a function of its trial."""

    def __init__(
        self,
        space: Any = None,
        metric: str | list[str] | None = None,
        mode: str | list[str] | None = None,
        points_to_evaluate: Sequence[Config] | None = None,
        sampler: Any = None,
        study_name: str | None = None,
        storage: Any = None,
        seed: int | None = None,
        evaluated_rewards: Sequence[Any] | None = None,
    ) -> None:
        super().__init__(space, metric, mode)
        self._points = list(points_to_evaluate or ())
        self._rewards = list(evaluated_rewards or ())
        if self._rewards and len(self._rewards) != len(self._points):
            raise ValueError("evaluated_rewards needs one value for each of points_to_evaluate")
        self._sampler = sampler or _optuna().samplers.TPESampler(seed=seed)
        self._study_name, self._storage = study_name or "optuna", storage
        self._study: Any = None
        self._numbers: dict[str, int] = {}

    @property
    def study(self) -> Any:
        if self._study is None:
            self._require()
            self._study = _optuna().create_study(
                storage=self._storage,
                sampler=self._sampler,
                study_name=self._study_name,
                directions=[f"{mode}imize" for mode in as_list(self._mode)],
                load_if_exists=True,
            )
            for index, point in enumerate(self._points):
                if self._rewards:
                    self.add_evaluated_point(point, self._rewards[index])
                else:
                    self._study.enqueue_trial(self._parameters(point))
        return self._study

    # Ray's name, by which programs reach the study to plot it.
    _ot_study = study

    def suggest(self, trial_id: str) -> Config:
        if callable(self._space):
            trial = self.study.ask()
            constants = self._space(trial)
            config = nest({**trial.params, **(constants or {})})
        else:
            distributions = self._distributions()
            trial = self.study.ask({name_of(path): each for path, each in distributions.items()})
            domains, drawn = dict(self._domains()), trial.params
            config = self._fill(
                {path: _value(domains.get(path), drawn[name_of(path)]) for path in distributions}
            )
        self._numbers[trial_id] = trial.number
        return config

    def on_trial_complete(
        self, trial_id: str, result: Metrics | None = None, error: bool = False
    ) -> None:
        values = self._outcome(result, error)
        state = None if values else _optuna().trial.TrialState.FAIL
        self.study.tell(self._numbers.pop(trial_id), values, state, skip_if_finished=True)

    def add_evaluated_point(self, parameters: Config, value: Any) -> None:
        if callable(self._space):
            raise TypeError("Known results cannot be added to a space that is a function")
        distributions = {name_of(path): each for path, each in self._distributions().items()}
        given = self._parameters(parameters)
        self.study.add_trial(
            _optuna().trial.create_trial(
                params={name: given[name] for name in distributions if name in given},
                distributions=distributions,
                values=as_list(value),
            )
        )

    def _distributions(self) -> dict[Path, Any]:
        base = _optuna().distributions.BaseDistribution
        native = {path: leaf for path, leaf in leaves(self._space) if isinstance(leaf, base)}
        return native | {path: _distribution(path, domain) for path, domain in self._domains()}

    def _parameters(self, point: Config) -> dict[str, Any]:
        parameters = flatten(point)
        for path, domain in self._domains():
            if _is_numbered(domain) and (name := name_of(path)) in parameters:
                assert isinstance(domain, Categorical)
                parameters[name] = domain.categories.index(parameters[name])
        return parameters


def _is_numbered(domain: Domain | None) -> bool:
    """Optuna can store only plain choices, so it chooses among others by their position."""
    return isinstance(domain, Categorical) and not all(
        isinstance(each, str | int | float | None) for each in domain.categories
    )


def _distribution(path: Path, domain: Domain) -> Any:
    kinds = _optuna().distributions
    match domain:
        case Categorical():
            choices = range(len(domain.categories)) if _is_numbered(domain) else domain.categories
            return kinds.CategoricalDistribution(choices)
        case Float(lower, upper, log, q):
            return kinds.FloatDistribution(lower, upper, log=log, step=None if log else q)
        case Integer(log=log, values=values):
            return kinds.IntDistribution(values[0], values[-1], log, 1 if log else values.step)
    raise ValueError(f"Optuna has no distribution for {name_of(path)}, which is {domain}")


def _value(domain: Domain | None, drawn: Any) -> Any:
    # Optuna has no steps on a log scale, so they are taken here.
    match domain:
        case Categorical() if _is_numbered(domain):
            return domain.categories[drawn]
        case Float(q=q):
            return quantize(drawn, q)
        case Integer(q=q):
            return round(drawn / q) * q if q > 1 else drawn
    return drawn
