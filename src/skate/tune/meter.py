"""Counts a trial's iterations and time, and adds them to what it reports."""

import functools
import os
import time

from skate.air.metrics import Metrics
from skate.engine import ray

# What a trial may report for each iteration, and the running total that it then gets.
_TOTALS = {"timesteps_this_iter": "timesteps_total", "episodes_this_iter": "episodes_total"}
COUNTERS = ("training_iteration", "time_total_s", *_TOTALS.values())


class Meter:
    def __init__(self, trial_id: str, restored: Metrics | None = None) -> None:
        restored = restored or {}
        self.iteration: int = restored.get("training_iteration", 0)
        self._earlier_seconds: float = restored.get("time_total_s", 0.0)
        self._totals = {name: restored[name] for name in _TOTALS.values() if name in restored}
        self._iterations = 0
        self._seconds = 0.0
        self._whereabouts = {
            "trial_id": trial_id,
            "pid": os.getpid(),
            "hostname": os.uname().nodename,
            "node_ip": ray.util.get_node_ip_address() if ray.is_initialized() else "127.0.0.1",
        }

    def stamp(self, metrics: Metrics, seconds: float) -> Metrics:
        """Count an iteration that took so long. A trial's own iteration and time are kept."""
        now = int(time.time())
        seconds = metrics.get("time_this_iter_s", seconds)
        self.iteration += 1
        self._iterations += 1
        self._seconds += seconds
        result = {
            **metrics,
            "done": bool(metrics.get("done")),
            "training_iteration": metrics.get("training_iteration", self.iteration),
            "timestamp": metrics.get("timestamp", now),
            "date": _date(now),
            "time_this_iter_s": seconds,
            "time_total_s": self._earlier_seconds + self._seconds,
            "time_since_restore": self._seconds,
            "iterations_since_restore": self._iterations,
            **self._whereabouts,
        }
        for part, total in _TOTALS.items():
            if metrics.get(part) is not None:
                self._totals[total] = self._totals.get(total, 0) + metrics[part]
            if total in self._totals:
                result.setdefault(total, self._totals[total])
        return result


@functools.lru_cache(maxsize=1)
def _date(now: int) -> str:
    return time.strftime("%Y-%m-%d_%H-%M-%S", time.localtime(now))
