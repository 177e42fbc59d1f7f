"""Growing a cluster, and planning for a large one."""

from benchmarks.model import CASE_PROGRAMS, RAY_REQUIREMENT, Case, Engine, Group
from benchmarks.units import duration

ENGINES = (
    # Ray's wheel lacks a file that its AutoscalingCluster needs. It would take at least this long.
    Engine(
        "ray_init",
        "Ray's plain init()",
        "ray",
        requirements=(RAY_REQUIREMENT,),
        own_program=(str(CASE_PROGRAMS / "autoscaler_ray_init.py"),),
    ),
)

GROW = Group("autoscaler_grow", CASE_PROGRAMS / "autoscaler_grow.py")
PLAN = Group("autoscaler_plan", CASE_PROGRAMS / "autoscaler_plan.py")

CASES = (
    Case("scale_from_zero", "From demand to a new node's result", GROW, duration, {"ray_init": 2}),
    Case("scale_when_full", "The same, when the nodes are full", GROW, duration, {"ray_init": 2}),
    Case("plan_100_shapes", "Plan: 2,000 nodes, 100,000 requests", PLAN, duration, ceiling=0.1),
    Case("plan_1000_shapes", "The same, of 1,000 shapes, not 100", PLAN, duration, ceiling=0.1),
    Case("plan_all_different", "The same, with no two alike", PLAN, duration, ceiling=0.1),
)
