"""What a trial's code calls: `report`, `get_checkpoint` and `get_context`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from skate.air.checkpoint import Checkpoint
from skate.air.metrics import Metrics


@dataclass
class TuneContext:
    """Outside a trial, every getter returns None."""

    _experiment_name: Any = None
    _trial_id: Any = None
    _trial_name: Any = None
    _trial_dir: Any = None
    _resources: Any = None

    def get_experiment_name(self) -> Any:
        return self._experiment_name

    def get_trial_id(self) -> Any:
        return self._trial_id

    def get_trial_name(self) -> Any:
        return self._trial_name

    def get_trial_dir(self) -> Any:
        return self._trial_dir

    def get_trial_resources(self) -> Any:
        return self._resources


class Session(Protocol):
    context: TuneContext
    # The latest that the trial reported, or else the one that it starts from.
    checkpoint: Checkpoint | None

    def report(self, metrics: Metrics, checkpoint: Checkpoint | None) -> None: ...

    def release_resources(self) -> None: ...


# A process runs one trial at a time, and any of its threads may report.
current: Session | None = None


def report(metrics: Mapping[str, Any], *, checkpoint: Checkpoint | None = None) -> None:
    """End an iteration. A checkpoint is in storage, for good, by the time this returns.

    If the trial is to stop here, this raises SystemExit. Outside a trial it does nothing, so
    that a trainable can be tried as a plain function.
    """
    if not isinstance(metrics, Mapping):
        raise TypeError(f"report() takes a dict of metrics, not {metrics!r}")
    if checkpoint is not None and not isinstance(checkpoint, Checkpoint):
        raise TypeError(f"checkpoint is {checkpoint!r}; use Checkpoint.from_directory(folder)")
    if current:
        current.report(dict(metrics), checkpoint)


def get_checkpoint() -> Checkpoint | None:
    return current.checkpoint if current else None


def get_context() -> TuneContext:
    return current.context if current else TuneContext()


def release_resources() -> None:
    """Give the trial's CPU back to the cluster, for a trial that only waits for workers.

    This applies to a trial of one CPU or less, as by default. It still counts towards how many
    trials run at once.
    """
    if current:
        current.release_resources()
