"""The trainer that runs the same loop on every worker, with any backend."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from skate.air.result import Result
from skate.train.backend import BackendConfig
from skate.train.config import RunConfig, ScalingConfig, TrainRunContext
from skate.train.run import Run

_HOW_TO_RESUME = (
    "To go on with a run, fit a trainer whose RunConfig has the same storage_path and name. "
    "To start from another checkpoint, pass it in train_loop_config"
)


class DataParallelTrainer:
    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any],
        *,
        train_loop_config: Any = None,
        backend_config: BackendConfig | None = None,
        scaling_config: ScalingConfig | None = None,
        run_config: RunConfig | None = None,
        datasets: Mapping[str, Any] | None = None,
        resume_from_checkpoint: None = None,
    ) -> None:
        if datasets:
            raise NotImplementedError(
                "skate has no Ray Data, so it does not support `datasets`; "
                "load the data in the loop, or pass it in train_loop_config"
            )
        if resume_from_checkpoint is not None:
            raise DeprecationWarning(f"resume_from_checkpoint is deprecated. {_HOW_TO_RESUME}")
        self.train_loop_per_worker = train_loop_per_worker
        self.train_loop_config = train_loop_config
        self.backend_config = backend_config or BackendConfig()
        self.scaling_config = scaling_config or ScalingConfig()
        self.run_config = run_config or RunConfig()
        for given, kind in ((self.scaling_config, ScalingConfig), (self.run_config, RunConfig)):
            if not isinstance(given, kind):
                raise ValueError(f"Expected a train.{kind.__name__}, not {type(given)}")
        self._bound_loop()

    def fit(self) -> Result:
        """Run the loop to its end, or raise `TrainingFailedError`."""
        settings = (self.train_loop_config, self.scaling_config, self.backend_config)
        return Run(self._bound_loop(), TrainRunContext(self.run_config, *settings)).fit()

    def as_trainable(self) -> Callable[[dict[str, Any]], None]:
        """For `Tuner(trainer)`, whose space has `train_loop_config` and `scaling_config`."""

        def train_trial(config: dict[str, Any]) -> None:
            self._for_trial(config).fit()

        return train_trial

    @classmethod
    def restore(cls, *_: Any, **__: Any) -> NoReturn:
        raise DeprecationWarning(f"restore and can_restore are deprecated. {_HOW_TO_RESUME}")

    can_restore = restore

    def _bound_loop(self) -> Callable[[], Any]:
        loop = self.train_loop_per_worker
        signature = inspect.signature(loop)
        if not signature.parameters:
            return loop
        try:
            signature.bind({})
        except TypeError:
            raise ValueError(
                f"train_loop_per_worker takes {signature}; it must take its config, or nothing"
            ) from None
        config = self.train_loop_config
        return functools.partial(loop, {} if config is None else config)

    def _for_trial(self, config: dict[str, Any]) -> "DataParallelTrainer":
        from skate.tune import session
        from skate.tune.integration.ray_train import TuneReportCallback

        for key in config.keys() - {"train_loop_config", "scaling_config"}:
            raise ValueError(f"A trainer cannot be tuned by {key!r}; put it in train_loop_config")
        trainer = copy.copy(self)
        tuned = config.get("train_loop_config", {})
        trainer.train_loop_config = {**(self.train_loop_config or {}), **tuned}
        trainer.scaling_config = config.get("scaling_config", self.scaling_config)
        trainer.run_config = dataclasses.replace(
            self.run_config,
            name=f"{self.run_config.name}/{session.get_context().get_trial_id()}",
            callbacks=[*self.run_config.callbacks, TuneReportCallback()],
        )
        return trainer
