"""Print the address of each of a running cluster's workers."""

import argparse

from skate.cli import cluster_flags


def add_flags(parser: argparse.ArgumentParser) -> None:
    cluster_flags.add_file(parser)


def main(flags: argparse.Namespace) -> int:
    with cluster_flags.existing(flags) as cluster:
        for ip in cluster.ask_head("worker_ips", "listing the workers"):
            print(ip)
    return 0
