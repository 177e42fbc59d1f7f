"""Starting a training run, and what its steps cost."""

from benchmarks.model import CASE_PROGRAMS, Case, Engine, Group
from benchmarks.units import duration

ENGINES = (
    Engine("ray_train", "Ray Train", "ray", requirements=("ray[train]==2.61.0", "torch")),
    Engine("torchrun", "torchrun", own_program=(str(CASE_PROGRAMS / "train_torchrun.py"),)),
)

START = Group("train_start", CASE_PROGRAMS / "train_trainer.py")
STEP = Group("train_steps", CASE_PROGRAMS / "train_trainer.py")
RAY_3 = {"ray_train": 3}

CASES = (
    Case("train_first_step", "`fit()` to the end of the first step", START, duration, RAY_3),
    Case("train_next_fit", "The same in a program's second `fit()`", START, duration, RAY_3),
    Case("train_report", "`report` without a checkpoint", START, duration, {"ray_train": 10}),
    Case("train_step", "One step on two workers", STEP, duration, {"torchrun": 1 / 1.03}),
)
