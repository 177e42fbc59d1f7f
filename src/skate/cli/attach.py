"""Open a shell on a cluster's head."""

import argparse

from skate.cli import cluster_flags
from skate.launcher import sessions


def add_flags(parser: argparse.ArgumentParser) -> None:
    cluster_flags.add_file(parser)
    cluster_flags.add_session(parser)
    parser.add_argument("-N", "--new", action="store_true", help="a new session of tmux or screen")


def main(flags: argparse.Namespace) -> int:
    if flags.new and not flags.multiplexer:
        raise argparse.ArgumentTypeError("--new needs --tmux or --screen")
    with cluster_flags.existing(flags) as cluster:
        return sessions.attach(cluster, flags.multiplexer, flags.new, flags.port_forward)
