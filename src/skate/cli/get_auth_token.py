"""Print the cluster's token, which is a login to its machines."""

import argparse
import sys

from skate.wire.tokens import find_token


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--generate", action="store_true", help="make one if there is none")


def main(flags: argparse.Namespace) -> int:
    # A pipe or a file gets the token and no more.
    sys.stdout.buffer.write(find_token(create=flags.generate) + b"\n" * sys.stdout.isatty())
    return 0
