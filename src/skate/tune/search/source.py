"""Where an experiment's configs come from: a searcher's suggestions, set into the space."""

import math
import random
from typing import Any

from skate.air.metrics import Metrics, flatten, to_json
from skate.tune.search.basic_variant import BasicVariantGenerator
from skate.tune.search.searcher import Searcher, configure, dump_searcher, load_searcher
from skate.tune.search.variants import resolve, variables
from skate.tune.trees import Config, copy_tree, merge, name_of


class Source:
    def __init__(
        self,
        searcher: Searcher,
        space: Config,
        num_samples: int,
        metric: str | None,
        mode: str | None,
    ) -> None:
        self.searcher = searcher
        self._space = space
        self._variables = variables(space)
        is_searched = configure(searcher, metric, mode, space, num_samples=num_samples)
        if self._variables and not is_searched:
            raise ValueError(
                f"{type(searcher).__name__} has a space of its own, so it cannot also search "
                f"{', '.join(map(name_of, self._variables))} in param_space"
            )
        self.is_blind = searcher.is_blind
        self.total: float = math.inf if num_samples == -1 else num_samples
        if isinstance(searcher, BasicVariantGenerator):
            self.total = searcher.total_samples
        # Trials that the searcher does not know, or has already seen end.
        self._strangers: set[str] = set()

    def suggest(self, trial_id: str) -> tuple[Config, dict[str, Any]] | str | None:
        """Return a config and the values that were searched for it, None, or FINISHED."""
        suggestion = self.searcher.suggest(trial_id)
        if suggestion is None or suggestion == Searcher.FINISHED:
            return None if suggestion is None else Searcher.FINISHED
        if not isinstance(suggestion, dict):
            raise TypeError(f"{type(self.searcher).__name__} suggested {suggestion!r}, not a dict")
        config = suggestion
        if not self.is_blind:
            config = resolve(merge(self._space, copy_tree(suggestion)), random.Random())
        if not self._variables:
            return config, {} if self.is_blind else flatten(suggestion)
        return config, {name_of(path): _at(config, path) for path in self._variables}

    def suggest_again(self, trial_id: str, parameters: dict[str, Any]) -> None:
        """Bring a restored searcher past a suggestion that it made after it was last saved."""
        repeated = self.suggest(trial_id)
        if not isinstance(repeated, tuple):
            self._strangers.add(trial_id)
        elif to_json(repeated[1]) != to_json(parameters):
            # It must not credit this trial's result to what it has suggested now.
            self.tell_end(trial_id, None, error=True)
            self.disown(trial_id)

    def tell_result(self, trial_id: str, result: Metrics) -> None:
        if trial_id not in self._strangers:
            self.searcher.on_trial_result(trial_id, result)

    def tell_end(self, trial_id: str, result: Metrics | None, error: bool) -> None:
        if trial_id not in self._strangers:
            self.searcher.on_trial_complete(trial_id, result=result, error=error)

    def disown(self, trial_id: str) -> None:
        self._strangers.add(trial_id)

    def get_state(self) -> dict[str, Any]:
        return {"searcher": dump_searcher(self.searcher), "strangers": self._strangers}

    def set_state(self, state: dict[str, Any]) -> None:
        load_searcher(self.searcher, state["searcher"])
        self._strangers = state["strangers"]


def _at(config: Any, path: tuple[Any, ...]) -> Any:
    for key in path:
        config = config[key]
    return config
