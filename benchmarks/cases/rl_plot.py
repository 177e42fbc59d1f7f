"""Draw the curves that runs left in BENCHMARK_CURVES: `python rl_plot.py FOLDER OUTPUT.svg`."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

ENGINES = {
    "skate": ("skate", "#0072b2"),
    "sb3": ("Stable-Baselines3", "#009e73"),
    "rllib": ("RLlib", "#d55e00"),
}
TARGET = 450

folder, output = map(Path, sys.argv[1:])
plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
figure, panels = plt.subplots(2, 2, figsize=(8, 5), sharey=True, layout="constrained")
for task, (by_time, by_steps) in zip(("ppo", "impala"), panels, strict=True):
    for engine, (title, colour) in ENGINES.items():
        for number, path in enumerate(sorted(folder.glob(f"{task}-{engine}-*.json"))):
            seconds, steps, returns = zip(*json.loads(path.read_text()), strict=True)
            style = {"color": colour, "linewidth": 1, "alpha": 0.7}
            by_time.plot(seconds, returns, label=None if number else title, **style)
            by_steps.plot([count / 1000 for count in steps], returns, **style)
    by_time.set(xlabel="Seconds since the process started", ylabel=f"{task.upper()}: mean return")
    by_steps.set(xlabel="Thousands of environment steps")
    for panel in (by_time, by_steps):
        panel.axhline(TARGET, color="grey", linewidth=0.5, linestyle="--")
        panel.set_xlim(left=0)
        panel.spines[["top", "right"]].set_visible(False)
figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
figure.savefig(output, metadata={"Date": None})
