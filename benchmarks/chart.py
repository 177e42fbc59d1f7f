"""Draw the README's chart from the figures in docs/benchmarks.md: python -m benchmarks.chart"""

from matplotlib.figure import Figure

from benchmarks.model import BENCHMARKS

DOCS = BENCHMARKS.parent / "docs"
# What the chart calls each, and how its row in the tables begins.
HEADLINES = {
    "Many small tasks": "Many tasks |",
    "Many actor calls": "Many actor calls |",
    "Start, first result, exit": "Import, `init`, first result, exit |",
    "Recovery from a node's death": "From a node's `kill -9` to the answer |",
    "Eight whole programs": "Programs, geometric mean |",
    "A job, from submit to success": "`echo` as a job, from submit to `SUCCEEDED` |",
    "Workflows: a chain of steps": "Chain of 200 steps | Ray",
    "Serve: requests": "No-op HTTP, default settings |",
    "Serve: against Ray at its fastest": "No-op HTTP | Ray",
    "Tune: short trials": "Trials, a new process for each |",
    "Train: time to the first step": "`fit()` to the end of the first step |",
    "RLlib: PPO learns CartPole": "PPO, start to a return of 450 | RLlib",
}
# Legible on light and dark pages alike.
INK, BAR = "#7d8590", "#2f81f7"


def ratio_of(beginning: str, rows: list[str]) -> float:
    row = next(row for row in rows if row.startswith(f"| {beginning}"))
    return next(float(cell[:-1]) for cell in row.split(" | ") if cell.endswith("x"))


def main() -> None:
    rows = [" ".join(line.split()) for line in (DOCS / "benchmarks.md").read_text().splitlines()]
    ratios = [ratio_of(beginning, rows) for beginning in HEADLINES.values()]
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(HEADLINES), [ratio - 1 for ratio in ratios], left=1, color=BAR)
    axes.bar_label(bars, [f"{ratio:.3g}x" for ratio in ratios], padding=4, color=INK)
    axes.set(xscale="log", xlim=(1, 2 * max(ratios)))
    axes.set_xticks([1, 10, 100], ["Ray", "10x", "100x"])
    axes.set_xlabel("Times as fast as Ray, on two cores (logarithmic)", color=INK)
    axes.invert_yaxis()
    axes.tick_params(which="both", colors=INK, length=0)
    axes.spines[:].set_visible(False)
    figure.savefig(DOCS / "images" / "speed.png", dpi=150, transparent=True)


if __name__ == "__main__":
    main()
