"""Hyperparameter search with durable trials: Ray Tune's API."""

import importlib

from skate.air import Checkpoint, CheckpointConfig, FailureConfig, Result, RunConfig
from skate.air.config import SyncConfig
from skate.alias.missing import missing_attribute
from skate.tune.analysis import ExperimentAnalysis
from skate.tune.callback import Callback
from skate.tune.error import TuneError
from skate.tune.progress_reporter import CLIReporter, JupyterNotebookReporter, ProgressReporter
from skate.tune.registry import register_env, register_trainable
from skate.tune.resources import PlacementGroupFactory
from skate.tune.result_grid import ResultGrid
from skate.tune.schedulers import create_scheduler
from skate.tune.search import create_searcher
from skate.tune.search.sample import (
    choice,
    grid_search,
    lograndint,
    loguniform,
    qlograndint,
    qloguniform,
    qrandint,
    qrandn,
    quniform,
    randint,
    randn,
    sample_from,
    uniform,
)
from skate.tune.session import TuneContext, get_checkpoint, get_context, report
from skate.tune.stopper import Stopper
from skate.tune.trainable import Trainable
from skate.tune.tune import run
from skate.tune.tune_config import TuneConfig
from skate.tune.tuner import Tuner
from skate.tune.wrappers import durable, with_parameters, with_resources

__all__ = [
    "CLIReporter",
    "Callback",
    "Checkpoint",
    "CheckpointConfig",
    "ExperimentAnalysis",
    "FailureConfig",
    "JupyterNotebookReporter",
    "PlacementGroupFactory",
    "ProgressReporter",
    "Result",
    "ResultGrid",
    "RunConfig",
    "Stopper",
    "SyncConfig",
    "Trainable",
    "TuneConfig",
    "TuneContext",
    "TuneError",
    "Tuner",
    "choice",
    "create_scheduler",
    "create_searcher",
    "durable",
    "get_checkpoint",
    "get_context",
    "grid_search",
    "lograndint",
    "loguniform",
    "qlograndint",
    "qloguniform",
    "qrandint",
    "qrandn",
    "quniform",
    "randint",
    "randn",
    "register_env",
    "register_trainable",
    "report",
    "run",
    "sample_from",
    "uniform",
    "with_parameters",
    "with_resources",
]


def __getattr__(name: str) -> object:
    if name == "logger":
        return importlib.import_module("skate.tune.logger")
    missing_attribute(__name__, name)
