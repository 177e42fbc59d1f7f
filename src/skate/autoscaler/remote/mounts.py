"""`file_mounts` and `cluster_synced_files`: which files go to a host, and which are left out."""

import os

from skate.autoscaler.config import ClusterConfig
from skate.autoscaler.remote.hosts import Host, from_home, run_program


def filters(config: ClusterConfig) -> list[str]:
    return [
        # A mount of the head's whole home must not pass its keys on.
        "--exclude=.skate/clusters",
        *(f"--exclude={pattern}" for pattern in config.rsync_exclude),
        *(f"--filter=dir-merge,- {name}" for name in config.rsync_filter),
    ]


def pairs(config: ClusterConfig) -> list[tuple[str, str]]:
    """Return each mount's source here and target there, as rsync needs them."""
    found = []
    for target, source in config.file_mounts.items():
        path = os.path.realpath(os.path.expanduser(source))
        if not os.path.exists(path):
            raise ValueError(f"file_mounts: {source}, the source of {target}, does not exist")
        found.append((f"{path}/", f"{target}/") if os.path.isdir(path) else (path, target))
    return found


def send(config: ClusterConfig, host: Host) -> None:
    for source, target in pairs(config):
        host.upload(source, target, filters(config))


def listing(config: ClusterConfig) -> list[str]:
    """Return the name, size and time of each file that `send` would consider."""
    command = ["rsync", "-r", "--list-only", *filters(config)]
    listings = (run_program([*command, source], f"Listing {source}") for source, _ in pairs(config))
    # A folder's time changes with files that are left out, too.
    return [line for text in listings for line in text.splitlines() if not line.startswith("d")]


def as_on_head(targets: list[str]) -> dict[str, str]:
    """Return the mounts that pass the head's own copies on to a worker."""
    return {target: os.path.join("~", from_home(target)) for target in targets}
