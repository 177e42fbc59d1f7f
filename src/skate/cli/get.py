"""Show all that is known of one task, actor, node, job, placement group, object or worker."""

import argparse

from skate.cli import inspecting
from skate.state import queries


def add_flags(parser: argparse.ArgumentParser) -> None:
    inspecting.add_resource(parser)
    parser.add_argument("id")
    inspecting.add_common_flags(parser)


def main(flags: argparse.Namespace) -> int:
    with inspecting.open_reader(flags) as reader:
        found = queries.get(reader, flags.resource, flags.id)
    if not found:
        raise ValueError(f"There is no {flags.resource[:-1].replace('_', ' ')} {flags.id}")
    inspecting.print_data(found, flags.format)
    return 0
