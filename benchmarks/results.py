"""The figures of every run, and the ratios between them."""

import statistics
from collections import defaultdict


class Results:
    """Costs by case and engine, in run order. None stands for a run that gave no figure."""

    def __init__(self) -> None:
        self._costs: dict[tuple[str, str], list[float | None]] = defaultdict(list)
        # Why an engine cannot run on this machine.
        self.left_out: dict[str, str] = {}

    def add(self, case: str, engine: str, cost: float | None) -> None:
        self._costs[case, engine].append(cost)

    def runs(self, case: str, engine: str) -> list[float | None]:
        return self._costs.get((case, engine), [])

    def failures(self, case: str, engine: str) -> int:
        return self.runs(case, engine).count(None)

    def cost(self, case: str, engine: str) -> float | None:
        costs = [cost for cost in self.runs(case, engine) if cost is not None]
        return statistics.median(costs) if costs else None

    def ratio(self, case: str, engine: str) -> float | None:
        """How many times better skate is.

        Each run is divided first, because its two sides ran back to back and so shared
        whatever else slowed the machine.
        """
        pairs = zip(self.runs(case, "skate"), self.runs(case, engine), strict=False)
        ratios = [theirs / ours for ours, theirs in pairs if ours and theirs]
        return statistics.median(ratios) if ratios else None
