"""Tells a leak from the ups and downs of work."""

from itertools import pairwise

# What each may gain and not be a leak: caches and bounded tables fill for a while. MiB, or counts.
ALLOWANCES = {
    "memory": 40,
    "store": 40,
    "disk": 40,
    "descriptors": 10,
    "threads": 6,
    "processes": 4,
}


def rising(samples):
    """Name what rose through each of the last three quarters of these samples.

    Each quarter is judged by its floor, which passing peaks do not move.
    """
    size, findings = len(samples) // 4, []
    for name, allowance in ALLOWANCES.items() if size else ():
        values = [sample[name] for sample in samples[-3 * size :]]
        floors = [min(values[start : start + size]) for start in range(0, 3 * size, size)]
        if all(later - earlier > allowance / 2 for earlier, later in pairwise(floors)):
            findings.append(f"Upward trend in {name}: " + ", ".join(f"{f:.0f}" for f in floors))
    return findings
