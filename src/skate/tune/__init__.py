"""Hyperparameter search with durable trials: Ray Tune's API."""

from skate.air import Checkpoint, CheckpointConfig, FailureConfig, Result, RunConfig
from skate.tune.error import TuneError
from skate.tune.registry import register_env, register_trainable
from skate.tune.resources import PlacementGroupFactory
from skate.tune.session import TuneContext, get_checkpoint, get_context, report
from skate.tune.trainable import Trainable
