"""Say why a job, task, actor or group waits or has failed, or who keeps an object alive."""

import argparse

from skate.cli import inspecting
from skate.state.explain import explain


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", nargs="?", help="default: all that waits, or has failed")
    inspecting.add_common_flags(parser, formats=False)


def main(flags: argparse.Namespace) -> int:
    with inspecting.open_reader(flags) as reader:
        inspecting.print_text("\n\n".join(explain(reader, flags.id)))
    return 0
