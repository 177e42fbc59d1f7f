"""Short trials, against Ray Tune and Optuna."""

from benchmarks.model import CASE_PROGRAMS, RAY_REQUIREMENT, Case, Engine, Group
from benchmarks.units import rate, times

ENGINES = (
    Engine("ray_tune", "Ray Tune", "ray", (RAY_REQUIREMENT.replace("==", "[tune]=="),)),
    Engine(
        "optuna",
        "Optuna (journal)",
        "optuna",
        ("optuna",),
        own_program=(str(CASE_PROGRAMS / "tune_optuna.py"),),
    ),
)

TRIALS = Group("tune_trials", CASE_PROGRAMS / "tune_trials.py")
SCALE = Group("tune_scale", CASE_PROGRAMS / "tune_trials.py")

CASES = (
    Case("tune_fresh", "Trials, a new process for each", TRIALS, rate, {"ray_tune": 100}),
    Case("tune_reuse", "Trials with `reuse_actors`", TRIALS, rate, {"ray_tune": 20, "optuna": 2}),
    # Exactly linear is 1x; quadratic would be 10x.
    Case("tune_slowdown", "Time a trial, 10,000 against 1,000", SCALE, times, ceiling=1.5),
)
