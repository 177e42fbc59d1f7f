"""Passes an experiment's events to those who only watch: users' callbacks, then Tune's own."""

from collections.abc import Sequence
from typing import Any

from skate.air.metrics import Metrics
from skate.tune.callback import Callback
from skate.tune.experiment.table import Event, Table
from skate.tune.experiment.trial import Trial

_HOOKS = {
    "finish": "on_trial_complete",
    "retry": "on_trial_recover",
    "fail": "on_trial_error",
}


class Output:
    """One of Tune's own."""

    def on_start(self, trial: Trial) -> None:
        pass

    def on_result(self, trial: Trial, result: Metrics) -> None:
        pass

    def on_end(self, trial: Trial) -> None:
        """It has finished, or failed, and may be pending again."""

    def tick(self) -> None:
        """About once a second."""

    def close(self) -> None:
        pass


class Observers:
    def __init__(
        self, table: Table, callbacks: Sequence[Callback], outputs: Sequence[Output]
    ) -> None:
        self._table, self._callbacks, self._outputs = table, callbacks, outputs
        self._step = 0

    def begin_step(self) -> None:
        self._call("on_step_begin")

    def end_step(self) -> None:
        self._call("on_step_end")
        self._step += 1

    def tick(self) -> None:
        for output in self._outputs:
            output.tick()

    def observe(self, event: Event) -> None:
        kind = event[0]
        if kind == "report":
            self._on_report(self._table.by_id[event[1]], event[2], event[3])
        elif kind == "start":
            trial = self._table.by_id[event[1]]
            for output in self._outputs:
                output.on_start(trial)
            self._call("on_trial_start", trial=trial)
            if trial.resume_from:
                self._call("on_trial_restore", trial=trial)
        elif kind in _HOOKS:
            trial = self._table.by_id[event[1]]
            for output in self._outputs:
                output.on_end(trial)
            self._call(_HOOKS[kind], trial=trial)

    def _on_report(self, trial: Trial, result: Metrics | None, checkpoint: str | None) -> None:
        if result is not None:
            if self._callbacks:
                self._call("on_trial_result", trial=trial, result=result)
            for output in self._outputs:
                output.on_result(trial, result)
        if checkpoint:
            self._call("on_checkpoint", trial=trial, checkpoint=trial.checkpoint)
            self._call("on_trial_save", trial=trial)

    def _call(self, hook: str, **arguments: Any) -> None:
        for callback in self._callbacks:
            getattr(callback, hook)(iteration=self._step, trials=self._table.trials, **arguments)
