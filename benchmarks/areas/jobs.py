"""Submitted jobs, and the commands that look at a cluster."""

from benchmarks.model import CASE_PROGRAMS, Case, Engine, Group
from benchmarks.units import duration

ENGINES = (Engine("ray_jobs", "Ray", "ray", requirements=("ray[default]==2.61.0",)),)

JOBS = Group("jobs", CASE_PROGRAMS / "jobs_and_commands.py")
RAY_5 = {"ray_jobs": 5}

CASES = (
    Case("job_trivial", "`echo` as a job, from submit to `SUCCEEDED`", JOBS, duration, RAY_5),
    Case("job_driver", "The same for a driver with a working folder", JOBS, duration, RAY_5),
    Case("job_command", "`job submit -- echo`, the whole command", JOBS, duration, RAY_5),
    Case("status_command", "`status`", JOBS, duration, RAY_5),
    Case("list_actors", "`list actors`, of 4", JOBS, duration, RAY_5),
    Case("list_tasks", "`list tasks`, 100 of 1,000", JOBS, duration, RAY_5),
)
