"""Each trial's `params.json`, `result.json`, `progress.csv`, `error.txt` and TensorBoard log.

They are views of the journal: written in batches, and for a trial that was cut off, written anew
when it goes on. For storage at a URL they are made in a local folder, and uploaded from there.
"""

import csv
import io
import os
import shutil
import tempfile
import time
from typing import Any

from skate.air import constants
from skate.air.metrics import Metrics, flatten, to_json
from skate.tune.experiment.trial import Trial
from skate.tune.output.observers import Output
from skate.tune.output.tensorboard import EventFormat, event_format
from skate.tune.trees import Config, map_leaves

_BATCH_SIZE = 1000
_LARGE_ARRAY = 8192


class TrialFiles(Output):
    def __init__(
        self, histories: dict[str, list[Metrics]], created_at: float, upload_period: float
    ) -> None:
        self._histories = histories
        self._events = event_format(created_at)
        self._open: dict[Trial, _Log] = {}
        self._upload_period = upload_period
        self._upload_due = time.monotonic() + upload_period
        self._staging = ""

    def on_start(self, trial: Trial) -> None:
        self._log_of(trial).write(
            constants.EXPR_PARAM_FILE, _line(_brief(trial.config)), replace=True
        )
        if trial.tracebacks:
            trial.folder.remove(constants.EXPR_ERROR_PICKLE_FILE)

    def on_result(self, trial: Trial, result: Metrics) -> None:
        log = self._log_of(trial)
        log.results.append(result)
        if len(log.results) >= _BATCH_SIZE:
            log.flush()

    def on_end(self, trial: Trial) -> None:
        log = self._log_of(trial)
        if trial.tracebacks:
            text = "\n\n".join(trial.tracebacks).encode(errors="replace")
            log.write(constants.EXPR_ERROR_FILE, text + b"\n", replace=True)
        if trial.status == Trial.ERROR:
            log.write(constants.EXPR_ERROR_PICKLE_FILE, trial.pickled_error, replace=True)
        log.flush()
        log.upload()
        if trial.is_finished():
            del self._open[trial]

    def tick(self) -> None:
        is_due = time.monotonic() > self._upload_due
        for log in self._open.values():
            log.flush()
            if is_due:
                log.upload()
        if is_due:
            self._upload_due = time.monotonic() + self._upload_period

    def close(self) -> None:
        self._upload_due = 0
        try:
            self.tick()
        finally:
            if self._staging:
                shutil.rmtree(self._staging, ignore_errors=True)

    def _log_of(self, trial: Trial) -> "_Log":
        if trial not in self._open:
            if not trial.folder.is_local:
                self._staging = self._staging or tempfile.mkdtemp(prefix="tune_")
                trial.local_path = os.path.join(self._staging, trial.folder.name)
            os.makedirs(trial.local_path, exist_ok=True)
            history = self._histories.pop(trial.trial_id, [])
            is_restart = not trial.last_result
            self._open[trial] = _Log(trial, [] if is_restart else history, self._events)
        return self._open[trial]


class _Log:
    def __init__(self, trial: Trial, results: list[Metrics], events: EventFormat | None) -> None:
        self._trial, self.results, self._events = trial, results, events
        # Those of the first result.
        self._columns: list[str] = []
        self._has_changed = False

    def write(self, name: str, data: bytes, replace: bool) -> None:
        self._has_changed = True
        path = f"{self._trial.local_path}/{name}"
        with open(path, "wb" if replace else "ab", buffering=0) as file:
            while data:
                data = data[file.write(data) :]

    def flush(self) -> None:
        results, self.results = self.results, []
        if not results:
            return
        is_first = not self._columns
        rows = [flatten({**result, "config": None}) for result in results]
        configs = {id(result["config"]): result["config"] for result in results}
        configs = {key: _brief(config) for key, config in configs.items()}
        lines = (_line({**result, "config": configs[id(result["config"])]}) for result in results)
        self.write(constants.EXPR_RESULT_FILE, b"".join(lines), is_first)
        self.write(constants.EXPR_PROGRESS_FILE, self._csv(rows), is_first)
        if events := self._events:
            header = events.header(self._trial.evaluated_params) if is_first else b""
            self.write(events.file_name, header + events.scalars(rows), is_first)

    def upload(self) -> None:
        trial = self._trial
        if self._has_changed and not trial.folder.is_local:
            trial.folder.upload(trial.local_path, os.listdir(trial.local_path))
            self._has_changed = False

    def _csv(self, rows: list[Metrics]) -> bytes:
        writer = csv.writer(text := io.StringIO())
        if not self._columns:
            self._columns = [name for name in rows[0] if name != "config"]
            writer.writerow(self._columns)
        writer.writerows(map(row.get, self._columns) for row in rows)
        return text.getvalue().encode(errors="replace")


def _brief(config: Config) -> Any:
    """A data set in the config is described, not spelt out on every line."""

    def describe(_: object, leaf: Any) -> Any:
        is_large = isinstance(size := getattr(leaf, "nbytes", 0), int) and size > _LARGE_ARRAY
        return f"<{type(leaf).__name__} of {size} bytes>" if is_large else leaf

    return map_leaves(config, describe)


def _line(value: object) -> bytes:
    return (to_json(value) + "\n").encode()
