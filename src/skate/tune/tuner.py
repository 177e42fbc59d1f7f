"""`Tuner`: the way to start an experiment, or to go on with one."""

import dataclasses
from typing import Any, Self

from skate.air.config import RunConfig
from skate.air.storage import PathLike
from skate.tune.analysis import ExperimentAnalysis
from skate.tune.execution.launch import Launch, Resumption, as_space
from skate.tune.experiment.store import RunStore, pickle_setting
from skate.tune.result_grid import ResultGrid
from skate.tune.tune_config import TuneConfig
from skate.tune.wrappers import recipe_of


class Tuner:
    def __init__(
        self,
        trainable: Any = None,
        *,
        param_space: Any = None,
        tune_config: TuneConfig | None = None,
        run_config: RunConfig | None = None,
    ) -> None:
        self._recipe = recipe_of(trainable)
        self._space = as_space(param_space)
        self._tune_config = tune_config or TuneConfig()
        self._run_config = run_config or RunConfig()
        for given, kind in ((self._tune_config, TuneConfig), (self._run_config, RunConfig)):
            if not isinstance(given, kind):
                raise TypeError(f"Tuner needs a tune.{kind.__name__}, not {given!r}")
        self._resumption: Resumption | None = None
        self._results: ResultGrid | None = None

    @classmethod
    def can_restore(cls, path: PathLike, storage_filesystem: Any = None) -> bool:
        try:
            RunStore.find(path, storage_filesystem)
        except FileNotFoundError:
            return False
        return True

    @classmethod
    def restore(
        cls,
        path: PathLike,
        trainable: Any,
        resume_unfinished: bool = True,
        resume_errored: bool = False,
        restart_errored: bool = False,
        param_space: Any = None,
        storage_filesystem: Any = None,
    ) -> Self:
        """Open the latest run in `path`, which is `storage_path/name`.

        Give `param_space` again if it holds object references, which do not outlive a cluster.
        """
        store = RunStore.find(path, storage_filesystem)
        store.check_trainable(recipe_of(trainable).name)
        if param_space is not None:
            store.replace_space(as_space(param_space))
        tune_config, run_config = store.read_settings()
        tuner = cls(
            trainable, param_space=store.space, tune_config=tune_config, run_config=run_config
        )
        tuner._resumption = Resumption(store, resume_unfinished, resume_errored, restart_errored)
        return tuner

    def fit(self) -> ResultGrid:
        """Run the trials. One that fails is recorded in the results, and raises nothing here."""
        tune, run = self._tune_config, self._run_config
        if self._resumption:
            # From storage each time, since a scheduler must hear the journal only once.
            tune, run = self._resumption.store.read_settings()
            outcome = Launch(self._recipe, self._space, tune, run).resume(self._resumption)
        else:
            settings = pickle_settings(tune, run)
            outcome = Launch(self._recipe, self._space, tune, run).start(settings)
        self._results = ResultGrid(ExperimentAnalysis.of(*outcome))
        return self._results

    def get_results(self) -> ResultGrid:
        if self._results is not None:
            return self._results
        if not self._resumption:
            raise RuntimeError("There are no results yet; call fit() first")
        store = self._resumption.store
        return ResultGrid(ExperimentAnalysis.of(store, store.read_table()))


def pickle_settings(tune: TuneConfig, run: RunConfig) -> bytes:
    # A filesystem may hold credentials, and an experiment may be moved.
    run = dataclasses.replace(run, storage_path=None, storage_filesystem=None)
    return pickle_setting("TuneConfig or RunConfig", (tune, run))
