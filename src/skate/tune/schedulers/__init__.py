"""Schedulers stop, pause or change trials according to their results."""

from skate.alias.missing import missing_attribute
from skate.tune.schedulers.async_hyperband import ASHAScheduler, AsyncHyperBandScheduler
from skate.tune.schedulers.hyperband import HyperBandScheduler
from skate.tune.schedulers.median_stopping_rule import MedianStoppingRule
from skate.tune.schedulers.pbt import PopulationBasedTraining
from skate.tune.schedulers.trial_scheduler import FIFOScheduler, TrialScheduler

__all__ = [
    "ASHAScheduler",
    "AsyncHyperBandScheduler",
    "FIFOScheduler",
    "HyperBandScheduler",
    "MedianStoppingRule",
    "PopulationBasedTraining",
    "TrialScheduler",
    "create_scheduler",
]

_BY_NAME: dict[str, type] = {
    "fifo": FIFOScheduler,
    "asha": ASHAScheduler,
    "async_hyperband": ASHAScheduler,
    "asynchyperband": ASHAScheduler,
    "hyperband": HyperBandScheduler,
    "median_stopping_rule": MedianStoppingRule,
    "medianstopping": MedianStoppingRule,
    "pbt": PopulationBasedTraining,
}


def create_scheduler(scheduler: str, **kwargs: object) -> TrialScheduler:
    if scheduler.lower() not in _BY_NAME:
        raise ValueError(f"scheduler is {scheduler!r}; use one of {', '.join(_BY_NAME)}")
    made: TrialScheduler = _BY_NAME[scheduler.lower()](**kwargs)
    return made


def __getattr__(name: str) -> object:
    missing_attribute(__name__, name)
