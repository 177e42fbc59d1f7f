"""Draws a run's samples."""

PANELS = {
    "throughput": "operations/s",
    "memory": "MiB",
    "descriptors": "",
    "threads": "",
    "processes": "",
    "store": "MiB",
    "disk": "MiB",
}


def plot(samples, title, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 10))
    figure.suptitle(title)
    figure.subplots_adjust(left=0.14, top=0.95, bottom=0.05)
    panels = figure.subplots(len(PANELS), sharex=True)
    for axes, (name, unit) in zip(panels, PANELS.items(), strict=True):
        axes.plot([sample["seconds"] for sample in samples], [sample[name] for sample in samples])
        axes.set_ylabel(f"{name}\n{unit}")
        axes.set_ylim(bottom=0)
    panels[-1].set_xlabel("seconds")
    figure.savefig(path)
