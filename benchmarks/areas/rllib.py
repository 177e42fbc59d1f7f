"""Reinforcement learning, against RLlib and Stable-Baselines3."""

from benchmarks.model import CASE_PROGRAMS, RAY_REQUIREMENT, Case, Engine, Group
from benchmarks.units import duration, rate

TORCH = "torch==2.13.0"
ENGINES = (
    Engine("rllib", "RLlib", "ray", (RAY_REQUIREMENT.replace("==", "[rllib]=="), TORCH)),
    Engine(
        "sb3",
        "Stable-Baselines3",
        "stable_baselines3",
        ("stable-baselines3==2.9.2", TORCH),
        own_program=(str(CASE_PROGRAMS / "rl_sb3.py"),),
    ),
)

PPO, IMPALA, IMAGES = (
    Group(f"rl_{name}", CASE_PROGRAMS / "rl_rllib.py") for name in ("ppo", "impala", "images")
)
CASES = (
    Case("rl_ppo_steps", "PPO, environment steps", PPO, rate, {"rllib": 4, "sb3": 2}),
    Case("rl_ppo_target", "PPO, start to a return of 450", PPO, duration, {"rllib": 3, "sb3": 2}),
    Case("rl_impala_steps", "IMPALA, environment steps", IMPALA, rate, {"rllib": 4}),
    Case("rl_impala_target", "IMPALA, start to a return of 450", IMPALA, duration, {"rllib": 3}),
    Case("rl_images_steps", "PPO on images, steps", IMAGES, rate, {"rllib": 1, "sb3": 1}),
)
