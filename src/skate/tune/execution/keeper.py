"""Keeps an experiment in storage as it runs, and brings it back from there."""

import logging
import time
from collections.abc import Iterator, Sequence

import cloudpickle

from skate.air.checkpoint_store import CheckpointStore
from skate.air.metrics import Metrics
from skate.tune.callback import Callback
from skate.tune.experiment.experiment import Experiment
from skate.tune.experiment.store import RunStore
from skate.tune.experiment.table import Event
from skate.tune.experiment.trial import Trial, checkpoint_number

# A snapshot takes longer the more a searcher knows, so they are spaced by what they cost.
_PAUSE_PER_SNAPSHOT_SECOND = 50
# Events that may wait so long where each write is a request, unless they bring a checkpoint.
_ROUTINE = ("report", "clock", "delete")
_ROUTINE_SECONDS = 10


class Keeper:
    def __init__(
        self, store: RunStore, experiment: Experiment, callbacks: Sequence[Callback], durable: bool
    ) -> None:
        self._store, self._experiment, self._callbacks = store, experiment, callbacks
        self._durable = durable
        self._snapshot_due = self._routine_due = 0.0
        self._snapshot_count = 0
        self._is_broken = False

    def load(self) -> dict[str, list[Metrics]]:
        """Replay the journal, and return the results of each trial that may yet go on."""
        if snapshot := self._store.read_snapshot():
            self._experiment.source.set_state(snapshot)
            for callback, state in zip(self._callbacks, snapshot["callbacks"], strict=False):
                if state is not None:
                    callback.set_state(state)
            self._snapshot_count = snapshot["events"]
        histories: dict[str, list[Metrics]] = {}

        def events() -> Iterator[Event]:
            for event in self._store.read_events():
                match event:
                    case ("report", trial_id, dict(result), _):
                        histories.setdefault(trial_id, []).append(result)
                    case ("finish", trial_id) | ("revive", trial_id, True):
                        histories.pop(trial_id, None)
                yield event

        self._experiment.replay(events(), self._snapshot_count)
        return histories

    def take_over(self) -> None:
        """Shut out the earlier driver, and its trials, which may outlive it by a step."""
        experiment = self._experiment
        if experiment.event_count:
            # In an object store, it is by writing that a driver claims the journal.
            experiment.record("clock", experiment.table.elapsed)
            self.commit(everything=True)
            self._store.take_over()
        for trial in list(experiment.table.running.values()):
            self.salvage(trial)

    def salvage(self, trial: Trial) -> None:
        """Take up a checkpoint whose trial or driver died just after it was stored."""
        checkpoints = CheckpointStore(trial.folder)
        checkpoints.discard_partial()
        for checkpoint, result in checkpoints.committed():
            name = checkpoint.folder.name
            if checkpoint_number(name) >= trial.next_checkpoint:
                count = result.get("training_iteration")
                is_known = count == trial.last_result.get("training_iteration")
                self._experiment.report(trial, None if is_known else result, name)

    def commit(self, everything: bool = False) -> None:
        """Write the new events, then do what had to wait for that.

        A local write outlives the driver at once, and reaches the disk with the next checkpoint
        or tick.
        """
        experiment, store = self._experiment, self._store
        events = experiment.unsaved
        everything = everything or self._durable or any(map(_has_checkpoint, events))
        if self._is_broken or not (
            everything or store.folder.is_local or any(e[0] not in _ROUTINE for e in events)
        ):
            return
        if events:
            # After a write that failed half way, nothing more may follow it.
            self._is_broken = True
            store.write_events(events)
            self._is_broken, experiment.unsaved = False, []
        if everything:
            store.journal.sync()
            for trial, checkpoint in experiment.table.deletable():
                CheckpointStore(trial.folder).delete(checkpoint.folder.name)
                experiment.record("delete", trial.trial_id, checkpoint.folder.name)

    def tick(self) -> None:
        if self._store.folder.is_local or time.monotonic() > self._routine_due:
            self._routine_due = time.monotonic() + _ROUTINE_SECONDS
            self.commit(everything=True)

    def snapshot(self, force: bool = False) -> None:
        experiment, started = self._experiment, time.monotonic()
        is_new = experiment.event_count > self._snapshot_count and not experiment.unsaved
        if not is_new or (started < self._snapshot_due and not force):
            return
        try:
            callbacks = [callback.get_state() for callback in self._callbacks]
            state = {"events": experiment.event_count, "callbacks": callbacks}
            pickled = cloudpickle.dumps(state | experiment.source.get_state())
        except Exception as error:
            if self._snapshot_due < float("inf"):
                logging.getLogger("skate.tune").warning(
                    "The searcher or a callback cannot be saved (%r). A restored searcher will "
                    "be told of every trial again instead.",
                    error,
                )
            self._snapshot_due = float("inf")
            return
        self._store.write_snapshot(pickled)
        self._snapshot_count, now = experiment.event_count, time.monotonic()
        self._snapshot_due = now + (now - started) * _PAUSE_PER_SNAPSHOT_SECOND


def _has_checkpoint(event: Event) -> bool:
    return event[0] == "report" and event[3] is not None
