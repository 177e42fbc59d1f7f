"""Every area's cases and engines, and the choice among them."""

import importlib
import pkgutil
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks import areas
from benchmarks.model import Case, Group
from benchmarks.units import duration

PROGRAMS = "programs"
PROGRAMS_MEAN_TARGET = 3
PROGRAM_TARGET = 1

_NAMES = sorted((area.name for area in pkgutil.iter_modules(areas.__path__)), key="core".__ne__)
_AREAS = [importlib.import_module(f"{areas.__name__}.{name}") for name in _NAMES]
CASES = tuple(case for area in _AREAS for case in area.CASES)
ENGINES = {engine.name: engine for area in _AREAS for engine in area.ENGINES}


def program_cases(folder: Path) -> list[Case]:
    """One case for each Ray program in the folder."""
    return [
        Case(
            f"program_{path.stem}",
            f"`{path.name}`",
            Group(PROGRAMS, path, whole=True),
            duration,
            {"ray": PROGRAM_TARGET},
        )
        for path in sorted(folder.resolve().glob("*.py"))
    ]


def select(cases: list[Case], patterns: list[str]) -> list[Case]:
    """The cases whose own name, or whose group's, matches one of the shell patterns."""

    def matches(case: Case, pattern: str) -> bool:
        return fnmatchcase(case.name, pattern) or fnmatchcase(case.group.name, pattern)

    for pattern in patterns:
        if not any(matches(case, pattern) for case in cases):
            raise ValueError(f"no case or group matches {pattern!r}; --list shows them")
    return [case for case in cases if any(matches(case, pattern) for pattern in patterns)]
