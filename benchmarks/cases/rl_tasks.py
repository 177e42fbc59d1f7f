"""What the reinforcement learning programs share: tasks, hyperparameters, and the clock.

With BENCHMARK_CURVES set to a folder, each run leaves its learning curve there for rl_plot.py.
"""

import json
import os
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

SEED = int(os.environ.get("BENCHMARK_RUN", "0"))
# The cases are named rl_TASK_steps and rl_TASK_target.
TASK = sys.argv[1].split("_")[1] if sys.argv[1:] else "ppo"
TO_TARGET = TASK != "images"

TARGET = 450
WINDOW = 20
MOST_STEPS = 2_000_000
LEAST_SECONDS = 5

ENVS = 8
HIDDENS = [64, 64]
FILTERS = [[32, 8, 4], [64, 4, 2], [64, 3, 1]]  # Mnih et al., 2015
IMAGE_HEAD = [512]
GAMMA, LAMBDA, CLIP, VF_COEFF, GRAD_CLIP = 0.99, 0.95, 0.2, 0.5, 0.5
BATCH, MINIBATCH, EPOCHS, LR = (512, 128, 4, 2.5e-4) if TASK == "images" else (2048, 256, 10, 1e-3)


class Catch(gym.Env):
    """Move a paddle under a falling ball, seen as four frames of 84 by 84, as Atari games are."""

    observation_space = gym.spaces.Box(0, 1, (84, 84, 4), np.float32)
    action_space = gym.spaces.Discrete(3)
    CELL, CELLS = 7, 12

    def __init__(self, config=None):
        pass

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, self.column = 0, self.np_random.integers(self.CELLS)
        self.paddle = self.CELLS // 2
        return self.draw(), {}

    def step(self, action):
        self.paddle = min(max(self.paddle + action - 1, 0), self.CELLS - 1)
        self.row += 1
        landed = self.row == self.CELLS - 1
        return self.draw(), float(landed and self.paddle == self.column), landed, False, {}

    def draw(self):
        image = np.zeros((self.CELLS, self.CELL, self.CELLS, self.CELL, 4), np.float32)
        image[self.row, :, self.column] = image[-1, :, self.paddle] = 1
        return image.reshape(84, 84, 4)


def seconds_since_process_start():
    ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")


def measure(engine, iterate):
    """Call `iterate() -> (steps so far, mean return)` until done, and print the costs.

    The rate leaves out the first iteration, in which each library warms up.
    """
    curve = []
    while True:
        steps, mean_return = iterate()
        curve.append((seconds_since_process_start(), int(steps), float(mean_return)))
        seconds, warm_steps = curve[-1][0] - curve[0][0], steps - curve[0][1]
        if mean_return >= TARGET if TO_TARGET else seconds >= LEAST_SECONDS:
            break
        assert steps < MOST_STEPS, f"the return is still {mean_return} after {steps} steps"
    print(f"rl_{TASK}_steps={seconds / warm_steps:.6g}", flush=True)
    if TO_TARGET:
        print(f"rl_{TASK}_target={curve[-1][0]:.6g}", flush=True)
    if folder := os.environ.get("BENCHMARK_CURVES"):
        os.makedirs(folder, exist_ok=True)
        Path(folder, f"{TASK}-{engine}-{SEED}.json").write_text(json.dumps(curve))
