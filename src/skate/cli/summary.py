"""Count tasks by function and state, actors by class and state, or objects by how they are held."""

import argparse

from skate.cli import inspecting
from skate.state import reports
from skate.tables import table


def add_flags(parser: argparse.ArgumentParser) -> None:
    inspecting.add_resource(parser, ("tasks", "actors", "objects"))
    inspecting.add_common_flags(parser)


def main(flags: argparse.Namespace) -> int:
    silent: list[str] = []
    with inspecting.open_reader(flags) as reader:
        result = reports.summarize(reader, flags.resource, silent)
    inspecting.warn_of_silence(silent)
    summary = result["cluster"]["summary"]
    if flags.format in ("json", "yaml"):
        inspecting.print_data(result, flags.format)
    elif flags.resource == "objects":
        (totals,) = summary.values()
        print(f"{totals['total_objects']} objects, {totals['total_size_mb']:.1f} MiB\n")
        print(table(totals["ref_type_counts"].most_common(), ("HELD AS", "HOLDERS")))
    elif summary:
        counts = {name: entry["state_counts"] for name, entry in sorted(summary.items())}
        states = sorted({state for by_state in counts.values() for state in by_state})
        rows = ([name, *map(by_state.get, states)] for name, by_state in counts.items())
        print(table(rows, ("NAME", *states)))
    else:
        print(f"No {flags.resource}.")
    return 0
