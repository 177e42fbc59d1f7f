"""Grid and random search. Each config follows from the seed and its number alone."""

import math
import random
from collections.abc import Sequence
from typing import Any

from skate.tune.search.sample import seed_from
from skate.tune.search.searcher import Searcher
from skate.tune.search.variants import Grid, resolve
from skate.tune.trees import Config, merge, replace


class BasicVariantGenerator(Searcher):
    """Goes through the whole grid `num_samples` times, drawing the other variables anew.

    Each of `points_to_evaluate` takes one of those rounds. With `constant_grid_search`, the
    trials of a round share their draws.
    """

    is_blind = True

    def __init__(
        self,
        points_to_evaluate: Sequence[Config] | None = None,
        max_concurrent: int = 0,
        constant_grid_search: bool = False,
        random_state: Any = None,
    ) -> None:
        super().__init__()
        self.max_concurrent = max_concurrent
        self._points = list(points_to_evaluate or ())
        self._constant = constant_grid_search
        self._random_state = random_state

    def set_search_properties(
        self, metric: str | None, mode: str | None, config: Config, **spec: Any
    ) -> bool:
        for point in self._points:
            if unknown := point.keys() - config.keys():
                raise ValueError(f"points_to_evaluate has {sorted(unknown)}, but param_space not")
        spaces = [*(merge(config, point) for point in self._points), config]
        self._spaces = [(space, Grid(space)) for space in spaces]
        *preset, usual = (grid.size for _, grid in self._spaces)
        samples = spec.get("num_samples", 1)
        rounds = math.inf if samples == -1 else max(samples - len(preset), 0)
        self.total_samples = sum(preset) + rounds * usual
        self._seed = seed_from(self._random_state)
        self._round = self._position = 0
        self._shared: Config | None = None
        return True

    def suggest(self, trial_id: str) -> Config:
        space, grid = self._spaces[min(self._round, len(self._points))]
        if self._constant:
            if self._shared is None or self._position == 0:
                self._shared = resolve(space, self._rng("all"), leave_grids=True)
            space = self._shared
        config: Config = resolve(
            replace(space, grid.point(self._position)), self._rng(self._position)
        )
        rounds, self._position = divmod(self._position + 1, grid.size)
        self._round += rounds
        return config

    def get_state(self) -> dict[str, Any]:
        return {"_seed": self._seed, "_round": self._round, "_position": self._position}

    def _rng(self, position: object) -> random.Random:
        return random.Random(f"{self._seed} {self._round} {position}")
