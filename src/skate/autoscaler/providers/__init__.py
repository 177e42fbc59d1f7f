"""Where machines come from: one module for each value of `provider.type`."""

import pkgutil
from typing import Final

from skate.autoscaler.providers.base import LaunchError, Machine, Provider

__all__ = ["LaunchError", "Machine", "Provider", "provider_class"]

_PROVIDERS: Final = {
    "local": "ssh:SshProvider",
    "slurm": "slurm:SlurmProvider",
    "kubernetes": "kubernetes:KubernetesProvider",
    "fake_multinode": "processes:ProcessProvider",
    "external": "external:ExternalProvider",
}


def provider_class(kind: str) -> type[Provider]:
    if kind not in _PROVIDERS:
        problem = f"provider.type {kind!r} is not supported" if kind else "provider.type is missing"
        raise ValueError(f"{problem}; use {', '.join(_PROVIDERS)} (which names your own class)")
    found: type[Provider] = pkgutil.resolve_name(f"{__name__}.{_PROVIDERS[kind]}")
    return found
