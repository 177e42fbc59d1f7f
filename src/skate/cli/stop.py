"""Stop what `skate start` started on this machine, and remove what crashed ones left."""

import argparse

from skate.api.discovery import GRACE_SECONDS
from skate.cli import registry
from skate.cli.commands import seconds


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-f", "--force", action="store_true", help="kill at once")
    parser.add_argument(
        "-g",
        "--grace-period",
        type=seconds,
        default=GRACE_SECONDS,
        metavar="SECONDS",
        help="kill whatever takes longer to stop (default: %(default)g)",
    )


def main(flags: argparse.Namespace) -> int:
    with registry.locked() as records:
        ended, killed = registry.end(records, 0 if flags.force else flags.grace_period)
        for record in records:
            registry.retire(record)
    if ended:
        print(f"Stopped {_processes(ended)}{f', {killed} by force' if killed else ''}.")
    else:
        print("Nothing that `skate start` started is running.")
    if len(records) > ended:
        print(f"Cleaned up after {_processes(len(records) - ended)} that had already ended.")
    return 0


def _processes(count: int) -> str:
    return "1 process" if count == 1 else f"{count} processes"
