"""Steps of experience: what runners send to learners."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class Batch:
    """Runs of consecutive steps, laid end to end: one row a step.

    A run ends with a step that is `terminated`, after which there is no reward to come, or `cut`,
    after which there is: the episode was truncated, or goes on outside this batch.
    The arrays may be read-only views of shared memory.
    """

    obs: Array
    actions: Array
    dist_inputs: Array
    """What the acting policy gave: logits, or means and log standard deviations."""
    versions: Array
    """How many gradient steps the acting policy had taken."""
    rewards: Array
    terminated: Array
    cut: Array
    obs_after_cuts: Array
    """One row for each `cut` step: the observation that it led to."""

    def __len__(self) -> int:
        return len(self.rewards)

    @classmethod
    def join(cls, batches: Sequence["Batch"]) -> "Batch":
        if len(batches) == 1:
            return batches[0]
        columns = zip(*(vars(batch).values() for batch in batches), strict=True)
        return cls(*map(np.concatenate, columns))

    def split(self, size: int) -> list["Batch"]:
        """Consecutive pieces of `size` steps; the last holds what is left."""
        return [self._piece(start, start + size) for start in range(0, len(self), size)]

    def _piece(self, start: int, stop: int) -> "Batch":
        rows = {name: column[start:stop] for name, column in vars(self).items()}
        cuts_before = self.cut[:start].sum()
        after = self.obs_after_cuts[cuts_before : cuts_before + rows["cut"].sum()]
        if not (rows["cut"][-1] or rows["terminated"][-1]):
            rows["cut"] = np.append(rows["cut"][:-1], True)
            after = np.concatenate([after, self.obs[stop : stop + 1]])
        return Batch(**rows | {"obs_after_cuts": after})
