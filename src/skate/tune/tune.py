"""`run`: the older way to start an experiment, with every setting as an argument."""

import contextlib
import dataclasses
from typing import Any

from skate.air.checkpoint import Checkpoint
from skate.air.config import CheckpointConfig, FailureConfig, RunConfig
from skate.air.storage import PathLike
from skate.tune.analysis import ExperimentAnalysis
from skate.tune.error import TuneError
from skate.tune.execution.launch import Launch, Resumption, as_space, experiment_folder
from skate.tune.experiment.store import RunStore
from skate.tune.tune_config import TuneConfig
from skate.tune.tuner import Tuner, pickle_settings
from skate.tune.wrappers import recipe_of, with_resources

# After "AUTO+": whether unfinished trials go on, whether failed ones do, and whether from scratch.
_RESUMING = {
    "": (True, False, False),
    "ERRORED": (True, True, False),
    "RESTART_ERRORED": (True, False, True),
    "ERRORED_ONLY": (False, True, False),
    "RESTART_ERRORED_ONLY": (False, False, True),
}


def run(
    run_or_experiment: Any,
    *,
    config: Any = None,
    resources_per_trial: Any = None,
    max_failures: int = 0,
    fail_fast: bool | str = False,
    restore: PathLike | None = None,
    resume: bool | str | None = None,
    raise_on_failed_trial: bool = True,
    keep_checkpoints_num: int | None = None,
    checkpoint_score_attr: str | None = None,
    checkpoint_freq: int = 0,
    checkpoint_at_end: bool = False,
    **settings: Any,
) -> ExperimentAnalysis:
    """`settings` are the fields of `TuneConfig` and `RunConfig`.

    `restore` is a checkpoint for the trials to start from; `resume` goes on with an experiment.
    """
    tune = TuneConfig(**_take(settings, TuneConfig))
    run_settings = _take(settings, RunConfig)
    if settings:
        raise TypeError(f"skate's tune.run() does not support {', '.join(settings)}")
    run_settings.setdefault("failure_config", FailureConfig(max_failures, fail_fast))
    keeping = run_settings.get("checkpoint_config") or CheckpointConfig()
    keeping = CheckpointConfig(**keeping) if isinstance(keeping, dict) else keeping
    older: dict[str, Any] = {
        "num_to_keep": keep_checkpoints_num,
        "checkpoint_frequency": checkpoint_freq,
        "checkpoint_score_attribute": (checkpoint_score_attr or "").removeprefix("min-"),
        "checkpoint_score_order": (checkpoint_score_attr or "").startswith("min-") and "min",
    }
    run_settings["checkpoint_config"] = dataclasses.replace(
        keeping,
        checkpoint_at_end=checkpoint_at_end or bool(keeping.checkpoint_at_end),
        **{name: value for name, value in older.items() if value},
    )
    run_config = RunConfig(**run_settings)
    if resources_per_trial:
        run_or_experiment = with_resources(run_or_experiment, resources_per_trial)
    recipe, space = recipe_of(run_or_experiment), as_space(config)
    first = Checkpoint(restore, run_config.storage_filesystem) if restore else None

    if resumption := _resumption(resume, recipe, run_config):
        resumption.store.replace_space(space)
        store, table = Launch(recipe, space, tune, run_config, first).resume(resumption)
    else:
        # To resume, `run` is given its settings again, so it can do without storing them.
        stored = None
        with contextlib.suppress(TypeError):
            stored = None if first else pickle_settings(tune, run_config)
        store, table = Launch(recipe, space, tune, run_config, first).start(stored)
    if table.failed and raise_on_failed_trial:
        raise TuneError("Trials did not complete", list(table.failed.values()))
    return ExperimentAnalysis.of(store, table)


def _take(settings: dict[str, Any], kind: Any) -> dict[str, Any]:
    names = settings.keys() & {field.name for field in dataclasses.fields(kind)}
    return {name: settings.pop(name) for name in names}


def _resumption(resume: bool | str | None, recipe: Any, run: RunConfig) -> Resumption | None:
    if not resume:
        return None
    start, _, how = ("AUTO" if resume is True else resume).partition("+")
    if start != "AUTO" or how not in _RESUMING:
        ways = ", ".join(f"'AUTO+{way}'" for way in _RESUMING if way)
        raise ValueError(f"resume is {resume!r}; use True, 'AUTO', {ways}")
    if not run.name:
        raise ValueError("To resume, give the experiment's name")
    path = experiment_folder(recipe, run).path
    if resume is not True and not Tuner.can_restore(path, run.storage_filesystem):
        return None
    store = RunStore.find(path, run.storage_filesystem)
    store.check_trainable(recipe.name)
    return Resumption(store, *_RESUMING[how])
