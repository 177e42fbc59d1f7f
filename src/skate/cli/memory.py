"""Show each node's memory and store, and the largest objects with their holders."""

import argparse

from skate.cli import inspecting
from skate.state import queries, reports
from skate.tables import table


def add_flags(parser: argparse.ArgumentParser) -> None:
    inspecting.add_common_flags(parser)
    parser.add_argument("--limit", "--num-entries", "-n", type=int, default=30)
    parser.add_argument("--stats-only", action="store_true", help="leave the objects out")


def main(flags: argparse.Namespace) -> int:
    queries.check("objects", (), flags.limit)
    with inspecting.open_reader(flags) as reader:
        machines, found = reports.machines(reader), queries.Selection([], 0)
        if not flags.stats_only:
            found = queries.select(reader, "objects", (), queries.MOST_ROWS)
    largest = sorted(found.rows, key=lambda row: (-(row.object_size or 0), row.object_id))
    del largest[flags.limit :]
    inspecting.warn_of_silence(found.silent)
    if flags.format in ("json", "yaml"):
        inspecting.print_data({"nodes": machines, "objects": largest}, flags.format)
        return 0
    rows = (
        (
            id[:12],
            f"{_mib(machine.memory_used)} of {_mib(machine.memory_total)}",
            f"{_mib(machine.store_used)} of {_mib(machine.store_total)}",
            _mib(machine.spilled),
        )
        for id, machine in machines.items()
    )
    print(table(rows, ("NODE", "MEMORY", "STORE", "ON DISK")))
    if largest:
        keys = ("object_id", "object_size", "reference_type", "type", "pid", "ip")
        print(f"\n{inspecting.rows_table(largest, keys)}")
        print(f"\n{len(largest)} of {found.total} holders. For one object's: skate explain ID")
    return 0


def _mib(size: int) -> str:
    return f"{size / 2**20:,.0f} MiB"
