"""Run a shell command on a cluster's head, and exit as it does."""

import argparse

from skate.cli import cluster_flags


def add_flags(parser: argparse.ArgumentParser) -> None:
    cluster_flags.add_file(parser)
    parser.add_argument("command")
    cluster_flags.add_command(parser)


def main(flags: argparse.Namespace) -> int:
    return cluster_flags.run_command(flags, lambda _: str(flags.command))
