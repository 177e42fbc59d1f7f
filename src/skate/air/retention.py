"""Which of a run's checkpoints to keep: the best few, and always the latest."""

import bisect
import logging

from skate.air.checkpoint import Checkpoint
from skate.air.config import CheckpointConfig
from skate.air.metrics import Metrics, as_number, flatten, lookup, not_reported, score

Saved = tuple[Checkpoint, Metrics]


class Retention:
    """Only decides. Of equal scores, and without a score attribute, the newer is the better."""

    def __init__(self, config: CheckpointConfig) -> None:
        self._config = config
        self._ranked: list[tuple[float, Saved]] = []
        self._has_warned = False
        self.latest: Saved | None = None

    @property
    def best(self) -> list[Saved]:
        """At most `num_to_keep`, from worst to best."""
        return [saved for _, saved in self._ranked[-(self._config.num_to_keep or 0) :]]

    def add(self, checkpoint: Checkpoint, metrics: Metrics) -> list[Checkpoint]:
        """Return those to delete now."""
        self.latest = (checkpoint, metrics)
        bisect.insort(self._ranked, (self._score(metrics), self.latest), key=lambda each: each[0])
        if not (keep := self._config.num_to_keep):
            return []
        surplus = self._ranked[:-keep]
        self._ranked[:-keep] = [each for each in surplus if each[1] is self.latest]
        return [saved[0] for _, saved in surplus if saved is not self.latest]

    def _score(self, metrics: Metrics) -> float:
        if not (name := self._config.checkpoint_score_attribute):
            return 0
        value = lookup(metrics, name)
        if as_number(value) is None and not self._has_warned:
            self._has_warned = True
            missing = not_reported(name, flatten(metrics))
            reason = missing if value is None else f"{name} is {value!r}, not a number"
            logging.getLogger(__name__).warning("A checkpoint ranks last. %s", reason)
        return score(value, self._config.checkpoint_score_order)
