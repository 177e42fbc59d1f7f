"""Print the address of a running cluster's head."""

import argparse

from skate.cli import cluster_flags
from skate.wire.tcp import parse_address


def add_flags(parser: argparse.ArgumentParser) -> None:
    cluster_flags.add_file(parser)


def main(flags: argparse.Namespace) -> int:
    with cluster_flags.existing(flags) as cluster:
        if not (address := cluster.address()):
            raise RuntimeError(f"The head of {cluster.title} is not running")
        print(cluster.login or parse_address(address)[0])
    return 0
