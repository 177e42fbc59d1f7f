"""An experiment's state, the events that change it, and how they are stored."""

from skate.tune.experiment.trial import Trial

__all__ = ["Trial"]
