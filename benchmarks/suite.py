"""Running the chosen cases on the chosen engines, interleaved."""

import re
import subprocess
import sys
import time
from collections import defaultdict
from dataclasses import dataclass, field

from benchmarks.areas.core import INSTALL
from benchmarks.installs import installed_bytes, prepare
from benchmarks.launch import launch
from benchmarks.model import Case, Engine, Group
from benchmarks.results import Results

FIGURE = re.compile(r"(?<!\S)(\w+)=(\d+\.?\d*(?:e[-+]?\d+)?)(?!\S)")
OUTPUT_SHOWN_ON_FAILURE = 4000


@dataclass
class Suite:
    cases: list[Case]
    engines: list[Engine]
    pythons: dict[str, str]
    """Interpreters that the user supplied, by engine."""
    wrapper: list[str]
    seconds: float
    timeout: float
    results: Results = field(default_factory=Results)
    failed: bool = False
    _run: int = 0
    """Counted from 0. Cases that draw random numbers take it as their seed."""

    def run(self, runs: int) -> None:
        groups = defaultdict(list)
        for case in self.cases:
            groups[case.group].append(case)
        used = [engine for engine in self.engines if self._uses(engine) and self._permitted(engine)]
        pythons = {engine: self._prepare(engine) for engine in used}
        for run in range(runs):
            self._run = run
            # Taking turns to go first evens out whatever one engine leaves behind for the next.
            engines = list(reversed(pythons) if run % 2 else pythons)
            for group, cases in groups.items():
                if group is INSTALL and run > 0:
                    continue
                for engine in engines:
                    if names := [case.name for case in cases if case.runs_on(engine.name)]:
                        label = f"run {run + 1}/{runs}: {engine.name}"
                        self._record(label, engine, pythons[engine], group, names)

    def _uses(self, engine: Engine) -> bool:
        return any(case.runs_on(engine.name) for case in self.cases)

    def _permitted(self, engine: Engine) -> bool:
        if not engine.prefix:
            return True
        try:
            output, error = launch([*self.wrapper, *engine.prefix, "true"], {}, self.timeout)
        except OSError as refusal:
            output, error = "", str(refusal)
        if error:
            self.results.left_out[engine.name] = " ".join(output.split()) or error
        return not error

    def _prepare(self, engine: Engine) -> str | None:
        try:
            return prepare(engine, self.pythons.get(engine.name), self.wrapper)
        except (OSError, subprocess.CalledProcessError):
            self._fail(f"{engine.title} could not be set up, so its cases will have no figures")
            return None

    def _record(
        self, label: str, engine: Engine, python: str | None, group: Group, names: list[str]
    ) -> None:
        start, figures = time.monotonic(), {}
        try:
            if group is INSTALL:
                figures = {names[0]: installed_bytes(engine)}
            elif python:
                figures = self._run_program(engine, python, group, names)
        except (OSError, subprocess.CalledProcessError) as error:
            self._fail(f"{engine.title} failed on {group.name}: {error}")
        for name in names:
            self.results.add(name, engine.name, figures.get(name))
        subject = names[0] if len(names) == 1 else group.name
        print(f"{label} {subject} ({time.monotonic() - start:.1f} s)", file=sys.stderr)

    def _run_program(
        self, engine: Engine, python: str, group: Group, names: list[str]
    ) -> dict[str, float]:
        program = engine.own_program or (*engine.launcher, str(group.program))
        prefix = [*self.wrapper, *engine.prefix, *group.prefix]
        command = [*prefix, python, *program, *([] if group.whole else names)]
        variables = {"BENCHMARK_SECONDS": str(self.seconds), "BENCHMARK_RUN": str(self._run)}
        output, error = launch(command, variables, self.timeout)
        figures = {name: float(value) for name, value in FIGURE.findall(output)}
        if group.whole:
            # A program may print its time and only then find that its answer is wrong.
            figures = {names[0]: figures["seconds"]} if "seconds" in figures and not error else {}
        if error or not figures.keys() >= set(names):
            self._fail(
                f"{engine.title} failed on {group.program.name}: {error or 'a figure is missing'}\n"
                + output[-OUTPUT_SHOWN_ON_FAILURE:]
            )
        return figures

    def _fail(self, message: str) -> None:
        self.failed = True
        print(message, file=sys.stderr)
