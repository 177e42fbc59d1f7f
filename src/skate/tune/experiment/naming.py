"""Trials' ids, names and folders. No folder is ever given out twice."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from skate.tune.experiment.trial import Trial

Creator = Callable[[Trial], str] | None

_UNFIT_FOR_A_NAME = re.compile(r"[^A-Za-z0-9_.,=+-]")
_LONGEST_FOLDER_NAME = 130


class Naming:
    def __init__(self, run_id: str, name: Creator, dirname: Creator, taken: Iterable[str]) -> None:
        self._run_id, self._name, self._dirname = run_id, name, dirname
        self._taken = set(taken)

    def trial_id(self, number: int) -> str:
        return f"{self._run_id}_{number:05d}"

    def names(self, trial: Trial, number: int) -> tuple[str, str, str]:
        """Return the trial's name, its tag and the name of its folder."""
        values = (f"{name}={_brief(value)}" for name, value in trial.evaluated_params.items())
        tag = trial.experiment_tag = f"{number}_{','.join(values)}".rstrip("_")
        if self._name:
            trial.name = self._name(trial)
        if self._dirname:
            folder = self._dirname(trial)
            if not folder or "/" in folder or folder.startswith("."):
                raise ValueError(f"trial_dirname_creator gave {folder!r}; use a plain folder name")
        else:
            folder = folder_name(f"{trial.name}_{tag}")
        if folder in self._taken:
            folder += f"_{trial.trial_id}"
        return trial.name, tag, folder

    def reserve(self, folder: str) -> None:
        self._taken.add(folder)


def folder_name(text: str) -> str:
    return _UNFIT_FOR_A_NAME.sub("_", text[:_LONGEST_FOLDER_NAME]).lstrip(".")


def _brief(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return str(getattr(value, "__name__", value))[:40]
