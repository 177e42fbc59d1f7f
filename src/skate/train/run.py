"""One call of `fit`: attempts at running the loop on a group of workers, until one finishes."""

import logging
import os
from collections.abc import Callable
from typing import Any

from skate.air.checkpoint import Checkpoint
from skate.air.result import Result
from skate.air.storage import open_folder
from skate.engine import ray
from skate.train import ranks
from skate.train.checkpoints import RunCheckpoints
from skate.train.config import TrainRunContext
from skate.train.errors import ControllerError, WorkerGroupError
from skate.train.messages import Broadcast, Finished, Report, Upload
from skate.train.progress import Progress
from skate.train.session import TrainContext
from skate.train.worker_group import WorkerGroup

_logger = logging.getLogger(__name__)


class Run:
    def __init__(self, loop: Callable[[], Any], context: TrainRunContext) -> None:
        self._context = context
        self._config = config = context.run_config
        assert config.name and config.storage_path
        self._name = config.name
        # First, so that a loop that cannot be pickled leaves no folder.
        self._loop = ray.put(loop)
        self._folder = open_folder(config.storage_path, config.storage_filesystem) / config.name
        self._checkpoints = RunCheckpoints(self._folder, context.run_id, config.checkpoint_config)
        self._progress = Progress(context, self._folder.path)

    def fit(self) -> Result:
        if latest := self._checkpoints.latest:
            _logger.warning("The run %s exists, and goes on from %s", self._name, latest[0].path)
        with self._progress:
            try:
                value = self._attempt_until_finished()
            except WorkerGroupError:
                raise
            except Exception as error:
                raise ControllerError(error) from error
        checkpoint, metrics = self._checkpoints.latest or (None, None)
        return Result(metrics, checkpoint, None, self._folder, None, self._checkpoints.best, value)

    def _attempt_until_finished(self) -> Any:
        retries_left = self._config.failure_config.max_failures
        while True:
            try:
                return self._attempt()
            except WorkerGroupError as error:
                for callback in self._config.callbacks:
                    callback.after_exception(self._context, error.worker_failures)
                if retries_left == 0:
                    raise
                retries_left -= 1
                self._progress.failed(error)
                _logger.warning("%s\nThe workers start again, from the last checkpoint.", error)

    def _attempt(self) -> Any:
        settings = self._context.backend_config
        backend = settings.backend_cls()
        group = WorkerGroup(self._context.scaling_config, backend)
        with group.started(self._config.worker_runtime_env):
            self._checkpoints.discard_partial()
            run = (self._name, self._context.run_id, self._folder)
            kept = self._checkpoints.kept
            group.call("take_rank", [(TrainContext(rank, *run), kept) for rank in group.ranks])
            backend.on_start(group, settings)
            backend.on_training_start(group, settings)
            self._progress.started()
            value = self._serve_loops(group)
            backend.on_shutdown(group, settings)
            return value

    def _serve_loops(self, group: WorkerGroup) -> Any:
        change_folder = os.environ.get("RAY_CHDIR_TO_TRIAL_DIR") != "0"
        around = self._context.backend_config.train_func_context
        requests: list[Any] = group.start_loops(self._loop, around, change_folder)
        while True:
            answer = None
            match requests[0]:
                case Finished(value):
                    group.end_loops()
                    return value
                case Broadcast(value):
                    answer = value
                case Report():
                    answer = self._on_report(group, requests)
            requests = group.answer([answer] * len(group))

    def _on_report(self, group: WorkerGroup, reports: list[Report]) -> Any:
        answer = None
        checkpoint: Checkpoint | None = None
        if any(report.files is not None for report in reports):
            wanted = next(filter(None, (report.name for report in reports)), None)
            name = self._checkpoints.name_for_upload(wanted)
            shares = ranks.divide_files([report.files for report in reports])
            group.answer([Upload(name, files) for files in shares])
            answer = (checkpoint, _), _ = self._checkpoints.commit(name, wanted, reports[0].metrics)
        self._progress.reported(reports[0].metrics, checkpoint)
        metrics = [dict(report.metrics) for report in reports]
        for callback in self._config.callbacks:
            callback.after_report(self._context, metrics, checkpoint)
        return answer
