"""An experiment's decisions: which trial is next, and what follows from a result or a failure.

Nothing here starts a process or writes a file. Every change is an event, which goes to the table,
then to the scheduler, stopper and searcher, and waits in `unsaved` for the journal. To restore is
to play the journal to the same parties again, with their answers ignored, since those are in it.
"""

from collections.abc import Callable, Iterable
from typing import Any

from skate.air.config import FailureConfig
from skate.air.metrics import Metrics, flatten
from skate.tune.experiment.expectations import Expectations
from skate.tune.experiment.naming import Naming
from skate.tune.experiment.table import PAUSE, PAUSE_UNSAVED, SAVE, STOP, Event, Table
from skate.tune.experiment.trial import Trial
from skate.tune.schedulers import ASHAScheduler, FIFOScheduler, TrialScheduler
from skate.tune.search.source import Source
from skate.tune.stopper import Stopper
from skate.tune.trees import Config

# For schedulers that compare trials side by side, so many are made before they can run.
_PENDING_AHEAD = 200
# The loss of a node is not the trial's fault, unless it keeps happening.
_FREE_NODE_LOSSES = 3


class Experiment:
    """Also what a scheduler gets as its `tune_controller`."""

    def __init__(
        self,
        table: Table,
        source: Source,
        scheduler: TrialScheduler,
        stopper: Stopper | None,
        naming: Naming,
        expectations: Expectations,
        failures: FailureConfig,
        can_save: bool,
        saves_at_end: bool,
    ) -> None:
        self.table, self.source = table, source
        self._scheduler, self._stopper = scheduler, stopper
        self._naming, self._expectations = naming, expectations
        self._failures, self._can_save, self._saves_at_end = failures, can_save, saves_at_end
        # Whether any result can change what its trial does next.
        self.is_steered = stopper is not None or type(scheduler) is not FIFOScheduler
        self._works_ahead = source.is_blind and type(scheduler) not in (
            FIFOScheduler,
            ASHAScheduler,
        )
        self._has_more = True
        self._is_lull = False
        self._is_replaying = False
        self._searcher_has_heard = False
        self.unsaved: list[Event] = []
        self.event_count = 0
        # Is told of each new event, before the scheduler is.
        self.observe: Callable[[Event], None] = lambda event: None

    # What the runner asks and tells.

    @property
    def trials_to_come(self) -> float:
        return self.source.total - len(self.table.trials) if self._has_more else 0

    def next_trial(self, has_room: bool) -> Trial | None:
        """A searcher is asked only when there is room, so that it knows as much as it can."""
        table = self.table
        while self._works_ahead and len(table.pending) < _PENDING_AHEAD and self._add():
            pass
        trial = self._scheduler.choose_trial_to_run(self)
        if trial is None and has_room and self._add():
            trial = self._scheduler.choose_trial_to_run(self)
        is_stalled = trial is None and has_room and not table.running
        if (is_stalled or not self.trials_to_come) and table.paused and not self._is_lull:
            self.record("lull")
            trial = self._scheduler.choose_trial_to_run(self)
        return trial

    def report(self, trial: Trial, result: Metrics | None, checkpoint: str | None) -> None:
        if result is not None:
            result["config"], result["experiment_tag"] = trial.config, trial.experiment_tag
            self._expectations.check(result)
        self.record("report", trial.trial_id, result, checkpoint)

    def leave(self, trial: Trial) -> None:
        """The trial's code has ended, by itself or as it was told."""
        pauses = trial.order in (PAUSE, PAUSE_UNSAVED) and not trial.last_result.get("done")
        self.record("pause" if pauses else "finish", trial.trial_id)

    def fail(self, trial: Trial, traceback: str, pickled: bytes, node_was_lost: bool) -> None:
        is_free = node_was_lost and trial.num_lost_nodes < _FREE_NODE_LOSSES
        allowed = self._failures.max_failures
        is_over = self._is_over(trial)
        if is_over and node_was_lost:
            self.leave(trial)
        elif not is_over and (is_free or allowed < 0 or trial.num_failures < allowed):
            self.record("retry", trial.trial_id, traceback, is_free)
        else:
            self.record("fail", trial.trial_id, traceback, pickled)

    def should_stop(self) -> bool:
        return self._stopper is not None and self._stopper.stop_all()

    def wind_down(self) -> None:
        # Time is up, so no trial is to run again for the sake of its last checkpoint.
        self._has_more = self._saves_at_end = False
        for trial in self.table.live():
            self.stop_trial(trial)

    def record(self, *event: Any) -> None:
        if not self._is_replaying:
            self.unsaved.append(event)
            self._apply(event)

    def replay(self, events: Iterable[Event], heard_by_searcher: int) -> None:
        """The searcher was restored from a snapshot, taken after so many events."""
        self._is_replaying = True
        for event in events:
            self._searcher_has_heard = self.event_count < heard_by_searcher
            self._apply(event)
        self._is_replaying = self._searcher_has_heard = False
        if any(trial.last_result for trial in self.table.trials):
            self._expectations.waive()

    def resume(self, unfinished: bool, errored: bool, restart_errored: bool) -> None:
        """Deal with the trials that an earlier driver left."""
        for trial in list(self.table.running.values()):
            if trial.order in (PAUSE, PAUSE_UNSAVED) or self._is_over(trial):
                self.leave(trial)
            else:
                self.record("requeue", trial.trial_id)
        for trial in () if unfinished else self.table.live():
            self.stop_trial(trial)
        for trial_id in list(self.table.failed) if errored or restart_errored else ():
            self.record("revive", trial_id, restart_errored)

    # What schedulers ask and tell.

    def get_trials(self) -> list[Trial]:
        return self.table.trials

    def get_live_trials(self) -> list[Trial]:
        return self.table.live()

    def stop_trial(self, trial: Trial) -> None:
        if trial.status == Trial.RUNNING:
            self.record("order", trial.trial_id, STOP)
        elif not trial.is_finished():
            self.record("finish", trial.trial_id)

    def pause_trial(self, trial: Trial) -> None:
        if trial.status == Trial.RUNNING and trial.order in (None, SAVE):
            self.record("order", trial.trial_id, PAUSE)

    def save_trial(self, trial: Trial) -> None:
        if trial.status == Trial.RUNNING and trial.order is None and self._can_save:
            self.record("order", trial.trial_id, SAVE)

    def exploit(self, trial: Trial, donor: Trial, config: Config) -> None:
        """Let `trial` go on from the donor's checkpoint, with this config."""
        self.record("exploit", trial.trial_id, donor.trial_id, config)

    def can_make_way(self, trial: Trial) -> bool:
        """Whether others wait, and this trial could pause without starting over."""
        others_wait = self.table.pending or self.table.paused
        return bool(others_wait and (self._can_save or trial.resume_from))

    def _is_over(self, trial: Trial) -> bool:
        """Whether a trial that was cut off had nothing left to do, not even to save."""
        result = trial.last_result
        is_saved = trial.resume_from is not None and trial.resume_from[1] is result
        owes_checkpoint = self._saves_at_end and result and not is_saved
        return result.get("done") or (trial.order == STOP and not owes_checkpoint)

    def _add(self) -> bool:
        if not self.trials_to_come > 0:
            return False
        number = len(self.table.trials)
        trial_id = self._naming.trial_id(number)
        suggestion = self.source.suggest(trial_id)
        if not isinstance(suggestion, tuple):
            self._has_more = suggestion is None
            return False
        draft = Trial(trial_id, self.table.trainable_name, *suggestion, self.table.keeping)
        self.record("add", trial_id, *suggestion, *self._naming.names(draft, number))
        return True

    def _apply(self, event: Event) -> None:
        self.event_count += 1
        self.table.apply(event)
        try:
            if not self._is_replaying:
                self.observe(event)
        finally:
            # Even if a callback fails, since a replay counts on the answers being in the journal.
            self._react(event)

    def _react(self, event: Event) -> None:
        kind = event[0]
        if kind == "lull":
            self._is_lull = True
            self._scheduler.on_no_more_trials(self)
        elif kind == "report":
            if event[2] is not None and (self.is_steered or not self.source.is_blind):
                self._judge(self.table.by_id[event[1]], event[2])
        elif kind != "clock":
            self._advise(kind, self.table.by_id[event[1]], event)

    def _advise(self, kind: str, trial: Trial, event: Event) -> None:
        scheduler, source, tell = self._scheduler, self.source, not self._searcher_has_heard
        match kind:
            case "add":
                self._is_lull = False
                self._naming.reserve(trial.folder.name)
                if self._is_replaying and tell:
                    source.suggest_again(trial.trial_id, trial.evaluated_params)
                scheduler.on_trial_add(self, trial)
            case "revive":
                self._is_lull = False
                source.disown(trial.trial_id)
                scheduler.on_trial_add(self, trial)
            case "pause":
                scheduler.on_trial_pause(self, trial)
            case "exploit":
                scheduler.on_trial_exploit(self, trial, self.table.by_id[event[2]])
            case "finish":
                result = flatten(trial.last_result)
                if tell:
                    source.tell_end(trial.trial_id, result or None, error=False)
                scheduler.on_trial_complete(self, trial, result)
            case "fail":
                if tell:
                    source.tell_end(trial.trial_id, None, error=True)
                scheduler.on_trial_error(self, trial)

    def _judge(self, trial: Trial, result: Metrics) -> None:
        flat = flatten(result)
        is_last = result["done"] or result["training_iteration"] >= trial.last_iteration
        if (self._stopper and self._stopper(trial.trial_id, result)) or is_last:
            decision = STOP
        else:
            decision = self._scheduler.on_trial_result(self, trial, flat)
        if decision == STOP:
            self.stop_trial(trial)
            return
        if decision == PAUSE:
            self.pause_trial(trial)
        if not self._searcher_has_heard:
            self.source.tell_result(trial.trial_id, flat)
