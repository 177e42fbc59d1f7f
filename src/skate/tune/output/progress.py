"""Progress on the driver's output: a live table on a terminal, and plain lines in a log."""

import logging
import math
import sys
import time
from typing import Any

from skate.extras import import_from_extra
from skate.tune.experiment.table import Table
from skate.tune.experiment.trial import Trial
from skate.tune.output.observers import Output
from skate.tune.progress_reporter import CLIReporter, ProgressReporter

_TABLE_PERIOD_IN_A_LOG = 30
# Drawing looks at every trial, so in a large experiment it is spaced by what it costs.
_PAUSE_PER_DRAWING_SECOND = 50


class Failures(Output):
    """Shown however quiet the experiment is to be."""

    def on_end(self, trial: Trial) -> None:
        if trial.status != Trial.TERMINATED:
            outcome = "failed" if trial.status == Trial.ERROR else "failed, and will be tried again"
            log = logging.getLogger("skate.tune")
            log.error("Trial %s %s:\n%s", trial.name, outcome, trial.tracebacks[-1])


class Progress(Output):
    def __init__(
        self,
        table: Table,
        reporter: ProgressReporter | None,
        objective: tuple[str | None, str | None],
        total: float,
    ) -> None:
        self._table = table
        self._reporter = reporter or CLIReporter(max_report_frequency=_TABLE_PERIOD_IN_A_LOG)
        self._live: Any = None
        self._due = 0.0
        if isinstance(cli := self._reporter, CLIReporter):
            cli.metric, cli.mode = cli.metric or objective[0], cli.mode or objective[1]
            cli.total_samples = cli.total_samples or (None if total == math.inf else int(total))
        print(f"Results are in {table.folder}", flush=True)
        if type(self._reporter) is CLIReporter and sys.stdout.isatty():
            import_from_extra("rich", "tune")
            from rich.live import Live

            self._live = Live(auto_refresh=False)
            self._live.start()
            self._draw()

    def on_end(self, trial: Trial) -> None:
        is_plain = not self._live and type(self._reporter) is CLIReporter
        if is_plain and trial.status == Trial.TERMINATED:
            assert isinstance(self._reporter, CLIReporter)
            print(f"Finished: {self._reporter.describe(trial)}", flush=True)

    def tick(self) -> None:
        if self._live:
            if time.monotonic() > self._due:
                self._draw()
        elif self._reporter.should_report(self._table.trials, done=False):
            self._reporter.report(self._table.trials, False)

    def close(self) -> None:
        if self._live:
            try:
                self._draw()
            finally:
                self._live.stop()
        elif self._reporter.should_report(self._table.trials, done=True):
            self._reporter.report(self._table.trials, True)

    def _draw(self) -> None:
        from rich.text import Text

        assert isinstance(self._reporter, CLIReporter)
        started = time.monotonic()
        text = Text(self._reporter.render(self._table.trials), no_wrap=True, overflow="ellipsis")
        self._live.update(text, refresh=True)
        self._due = started + (time.monotonic() - started) * _PAUSE_PER_DRAWING_SECOND
