"""What the dashboard costs the cluster that it watches."""

from benchmarks.model import CASE_PROGRAMS, Case, Group
from benchmarks.units import times

ENGINES = ()

WATCHED = Group("dashboard_cost", CASE_PROGRAMS / "dashboard_cost.py")

CASES = tuple(
    Case(
        f"dashboard_{page}",
        f"Time of many tasks with the {page} page open",
        WATCHED,
        times,
        ceiling=1.05,
    )
    for page in ("overview", "tasks", "timeline", "memory")
)
