"""Durable workflows, against Ray 2.47, the last release that had them, and DBOS."""

from benchmarks.model import CASE_PROGRAMS, Case, Engine, Group
from benchmarks.units import duration, rate, times

ENGINES = (
    Engine(
        "ray_workflows",
        "Ray 2.47 (no syncs)",
        "ray",
        requirements=("ray==2.47.1", "click<8.2.2", "numpy", "pyarrow"),
    ),
    Engine(
        "dbos",
        "DBOS (SQLite, WAL)",
        "dbos",
        requirements=("dbos",),
        own_program=(str(CASE_PROGRAMS / "workflow_dbos.py"),),
    ),
    Engine("disk", "a write and a sync", own_program=(str(CASE_PROGRAMS / "workflow_disk.py"),)),
)

STEPS = Group("workflow_steps", CASE_PROGRAMS / "workflow_steps.py")
SCALE = Group("workflow_scale", CASE_PROGRAMS / "workflow_scale.py")
PEERS = {"ray_workflows": 10, "dbos": 2}

CASES = (
    Case("workflow_chain", "Chain of 200 steps", STEPS, rate, PEERS | {"disk": None}),
    Case("workflow_fan_out", "Fan-out of 200 steps", STEPS, rate, PEERS),
    Case("workflow_single", "Workflow of one step", STEPS, duration, PEERS),
    Case("workflow_100k", "Fan-out of 100,000 steps", SCALE, rate),
    # Exactly linear is 1x; quadratic would be 10x.
    Case("workflow_slowdown", "Time a step, against 10,000 wide", SCALE, times, ceiling=1.5),
    Case("workflow_long_chain", "Chain of 100,000 steps", SCALE, rate),
    Case("workflow_long_slowdown", "Time a step, against 10,000 long", SCALE, times, ceiling=1.5),
    Case("workflow_resume", "Resuming after 10,000 steps", SCALE, duration, ceiling=1),
    Case("workflow_recursion", "Continuations, each returning the next", SCALE, rate),
    Case("workflow_actor_serial", "Virtual actor writes, one at a time", SCALE, rate),
    Case("workflow_actor_many", "Virtual actor writes, 1,000 at once", SCALE, rate),
)
