"""Every trial of an experiment, as the sum of the events in its journal.

An event is a tuple: its kind, which names a method below, and that method's arguments. These
signatures are the stored format, so they may only gain arguments with defaults.
"""

from typing import Any

from skate.air.checkpoint import Checkpoint
from skate.air.config import CheckpointConfig
from skate.air.metrics import Metrics
from skate.air.retention import Retention
from skate.air.storage import Folder
from skate.tune.experiment.trial import Trial, checkpoint_number
from skate.tune.trees import Config

Event = tuple[Any, ...]

# Orders. The first two are also a scheduler's answers.
STOP = "STOP"
PAUSE = "PAUSE"
PAUSE_UNSAVED = "PAUSE_UNSAVED"
SAVE = "SAVE"

_TRACEBACKS_KEPT = 20


class Table:
    def __init__(self, folder: Folder, trainable_name: str, keeping: CheckpointConfig) -> None:
        self.folder = folder
        self.trainable_name = trainable_name
        self.keeping = keeping
        self.trials: list[Trial] = []
        self.by_id: dict[str, Trial] = {}
        # By id, in the order in which they entered that state.
        self.pending: dict[str, Trial] = {}
        self.running: dict[str, Trial] = {}
        self.paused: dict[str, Trial] = {}
        self.terminated: dict[str, Trial] = {}
        self.failed: dict[str, Trial] = {}
        self._in_state = {
            Trial.PENDING: self.pending,
            Trial.RUNNING: self.running,
            Trial.PAUSED: self.paused,
            Trial.TERMINATED: self.terminated,
            Trial.ERROR: self.failed,
        }
        # Checkpoints that retention has given up, but that are still in storage.
        self._surplus: dict[Checkpoint, Trial] = {}
        self.elapsed = 0.0

    def apply(self, event: Event) -> None:
        getattr(self, f"_on_{event[0]}")(*event[1:])

    def live(self) -> list[Trial]:
        return [*self.running.values(), *self.paused.values(), *self.pending.values()]

    def counts(self) -> dict[str, int]:
        return {state: len(trials) for state, trials in self._in_state.items() if trials}

    def deletable(self) -> list[tuple[Trial, Checkpoint]]:
        """A checkpoint stays while another trial is yet to go on from it."""
        if not self._surplus:
            return []
        resumable = (*self.live(), *self.failed.values())
        needed = {trial.resume_from[0] for trial in resumable if trial.resume_from}
        return [(trial, each) for each, trial in self._surplus.items() if each not in needed]

    def _move(self, trial_id: str, status: str) -> Trial:
        trial = self.by_id[trial_id]
        del self._in_state[trial.status][trial_id]
        self._in_state[status][trial_id] = trial
        trial.status, trial.order = status, None
        return trial

    def _on_add(
        self,
        trial_id: str,
        config: Config,
        parameters: dict[str, Any],
        name: str,
        tag: str,
        folder_name: str,
    ) -> None:
        trial = Trial(trial_id, self.trainable_name, config, parameters, self.keeping)
        trial.name, trial.experiment_tag, trial.folder = name, tag, self.folder / folder_name
        trial.local_path = trial.path
        self.trials.append(trial)
        self.by_id[trial_id] = self.pending[trial_id] = trial

    def _on_start(self, trial_id: str) -> None:
        self._move(trial_id, Trial.RUNNING)

    def _on_report(self, trial_id: str, result: Metrics | None, checkpoint: str | None) -> None:
        """A checkpoint without a result belongs to the last one."""
        trial = self.by_id[trial_id]
        if result is not None:
            trial.last_result = result
        if checkpoint:
            trial.resume_from = (Checkpoint.at(trial.folder / checkpoint), trial.last_result)
            trial.next_checkpoint = checkpoint_number(checkpoint) + 1
            self._surplus.update(dict.fromkeys(trial.retention.add(*trial.resume_from), trial))

    def _on_order(self, trial_id: str, order: str | None) -> None:
        self.by_id[trial_id].order = order

    def _on_pause(self, trial_id: str) -> None:
        self._move(trial_id, Trial.PAUSED)

    def _on_exploit(self, trial_id: str, donor_id: str, config: Config) -> None:
        trial = self.by_id[trial_id]
        trial.config, trial.resume_from = config, self.by_id[donor_id].resume_from
        trial.note_parameters(trial.evaluated_params)
        if trial.status == Trial.RUNNING:
            trial.order = PAUSE_UNSAVED

    def _on_finish(self, trial_id: str) -> None:
        trial = self._move(trial_id, Trial.TERMINATED)
        if trial.last_result:
            trial.last_result = {**trial.last_result, "done": True}

    def _on_retry(self, trial_id: str, traceback: str, node_was_lost: bool) -> None:
        self._on_requeue(trial_id)
        trial = self.by_id[trial_id]
        trial.tracebacks = [*trial.tracebacks[-_TRACEBACKS_KEPT:], traceback]
        trial.num_lost_nodes += node_was_lost
        trial.num_failures += not node_was_lost

    def _on_fail(self, trial_id: str, traceback: str, pickled_error: bytes) -> None:
        trial = self._move(trial_id, Trial.ERROR)
        trial.tracebacks.append(traceback)
        trial.num_failures += 1
        trial.pickled_error = pickled_error

    def _on_requeue(self, trial_id: str) -> None:
        if (trial := self.by_id[trial_id]).order == STOP:
            trial.last_iteration = trial.last_result["training_iteration"]
        self._move(trial_id, Trial.PENDING)

    def _on_revive(self, trial_id: str, from_scratch: bool) -> None:
        trial = self._move(trial_id, Trial.PENDING)
        trial.num_failures = trial.num_lost_nodes = 0
        trial.pickled_error = b""
        if trial.last_result:
            trial.last_result = {**trial.last_result, "done": False}
        if from_scratch:
            trial.resume_from, trial.last_result = None, {}
            trial.retention = Retention(self.keeping)

    def _on_delete(self, trial_id: str, checkpoint: str) -> None:
        del self._surplus[Checkpoint.at(self.by_id[trial_id].folder / checkpoint)]

    def _on_lull(self) -> None:
        """Only the scheduler cares."""

    def _on_clock(self, elapsed: float) -> None:
        self.elapsed = elapsed
