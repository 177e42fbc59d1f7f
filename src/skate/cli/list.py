"""List tasks, actors, nodes, jobs, placement groups, objects, workers or environments."""

import argparse
import sys

import msgspec

from skate.cli import inspecting
from skate.state import queries, tasks
from skate.state.reader import Reader
from skate.state.rows import ROWS


def add_flags(parser: argparse.ArgumentParser) -> None:
    inspecting.add_resource(parser)
    inspecting.add_common_flags(parser)
    add = parser.add_argument
    add(
        *("-f", "--filter"),
        type=inspecting.parse_filter,
        action="append",
        default=[],
        help="KEY=VALUE or KEY!=VALUE; may be repeated",
    )
    add("--limit", type=int, default=100)
    add("--detail", action="store_true", help="show every key")
    add("--follow", action="store_true", help="print each change to a task as it happens")


def main(flags: argparse.Namespace) -> int:
    with inspecting.open_reader(flags) as reader:
        if flags.follow:
            return _follow(reader, flags)
        rows, total, silent = queries.select(reader, flags.resource, flags.filter, flags.limit)
    kind = ROWS[flags.resource]
    if flags.format in ("json", "yaml") or (flags.detail and flags.format == "default"):
        inspecting.print_data(rows, flags.format)
    elif rows:
        keys = kind.__struct_fields__ if flags.detail else kind.brief.split()
        print(inspecting.rows_table(rows, keys))
    else:
        print(f"No {flags.resource.replace('_', ' ')}{' match' * bool(flags.filter)}.")
    if total > len(rows):
        print(f"These are the first {len(rows)}; for more, raise --limit.", file=sys.stderr)
    inspecting.warn_of_silence(silent)
    return 0


def _follow(reader: Reader, flags: argparse.Namespace) -> int:
    if flags.resource != "tasks" or flags.format == "yaml":
        raise argparse.ArgumentTypeError("--follow is for tasks, as a table or as lines of JSON")
    queries.check("tasks", flags.filter, flags.limit)
    keys, filters = ROWS["tasks"].brief.split(), queries.with_whole_ids(reader, flags.filter)
    for rows, missed in tasks.follow(reader, queries.searchable(filters)):
        if missed:
            print(f"Missed {missed} changes, which came too quickly.", file=sys.stderr)
        elif not rows:
            print("Following tasks. To stop, press Ctrl-C.", file=sys.stderr, flush=True)
        rows = queries.matching(rows, filters)
        if rows and flags.format == "json":
            print(msgspec.json.Encoder().encode_lines(rows).decode(), end="", flush=True)
        elif rows:
            print(inspecting.rows_table(rows, keys, header=False), flush=True)
    raise ConnectionError("The head has ended the subscription")
