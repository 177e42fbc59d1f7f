"""Copy files from a cluster's head."""

import argparse

from skate.autoscaler.remote import mounts
from skate.cli import cluster_flags


def add_flags(parser: argparse.ArgumentParser) -> None:
    cluster_flags.add_file(parser)
    cluster_flags.add_paths(parser)


def main(flags: argparse.Namespace) -> int:
    has_paths = cluster_flags.has_paths(flags)
    with cluster_flags.existing(flags) as cluster:
        pairs = [(flags.target, flags.source)] if has_paths else mounts.pairs(cluster.config)
        for here, there in pairs:
            cluster.host.download(there, here, mounts.filters(cluster.config))
    return 0
