"""Holds a searcher back, so that it knows more results when it suggests."""

from skate.air.config import check_count
from skate.air.metrics import Metrics
from skate.tune.search.searcher import Searcher, SearcherWrapper
from skate.tune.trees import Config


class ConcurrencyLimiter(SearcherWrapper):
    """With `batch`, the next trials are suggested only when all the last ones have ended."""

    def __init__(self, searcher: Searcher, max_concurrent: int, batch: bool = False) -> None:
        super().__init__(searcher)
        check_count("max_concurrent", max_concurrent, 1)
        self.max_concurrent = max_concurrent
        self.batch = batch
        self.live_trials: set[str] = set()
        self._ended: dict[str, tuple[Metrics | None, bool]] = {}

    def suggest(self, trial_id: str) -> Config | str | None:
        if len(self.live_trials) >= self.max_concurrent:
            return None
        suggestion = self.searcher.suggest(trial_id)
        if isinstance(suggestion, dict):
            self.live_trials.add(trial_id)
        return suggestion

    def on_trial_result(self, trial_id: str, result: Metrics) -> None:
        self.searcher.on_trial_result(trial_id, result)

    def on_trial_complete(
        self, trial_id: str, result: Metrics | None = None, error: bool = False
    ) -> None:
        self._ended[trial_id] = (result, error)
        if not self.batch or self._ended.keys() >= self.live_trials:
            for ended, (result, error) in self._ended.items():
                self.live_trials.discard(ended)
                self.searcher.on_trial_complete(ended, result=result, error=error)
            self._ended = {}

    def restore_from_dir(self, checkpoint_dir: str) -> None:
        super().restore_from_dir(checkpoint_dir)
        # The other experiment's trials will not end in this one.
        self.live_trials, self._ended = set(), {}
