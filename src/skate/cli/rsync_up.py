"""Copy files to a cluster's head, or to all its nodes."""

import argparse

from skate.autoscaler.remote import mounts
from skate.cli import cluster_flags


def add_flags(parser: argparse.ArgumentParser) -> None:
    cluster_flags.add_file(parser)
    cluster_flags.add_paths(parser)
    parser.add_argument("-A", "--all-nodes", action="store_true", help="to the workers too")


def main(flags: argparse.Namespace) -> int:
    has_paths = cluster_flags.has_paths(flags)
    with cluster_flags.existing(flags) as cluster:
        pairs = [(flags.source, flags.target)] if has_paths else mounts.pairs(cluster.config)
        for host in cluster.hosts(flags.all_nodes):
            for source, target in pairs:
                host.upload(source, target, mounts.filters(cluster.config))
    return 0
