"""Serves models over HTTP, with Ray Serve's API.

`traffic/` carries requests from proxies and handles to replicas; `control/` decides which replicas
exist. docs/serve.md says how they fit together.
"""

import importlib

from skate.alias.missing import missing_attribute
from skate.serve.api import (
    RunTarget,
    delete,
    get_app_handle,
    get_deployment_handle,
    run,
    run_many,
    shutdown,
    shutdown_async,
    start,
    status,
)
from skate.serve.asgi import ingress
from skate.serve.batching import batch
from skate.serve.config import HTTPOptions
from skate.serve.context import get_multiplexed_model_id, get_replica_context
from skate.serve.deployment import Application, Deployment, deployment
from skate.serve.multiplex import multiplexed

__all__ = [
    "Application",
    "Deployment",
    "HTTPOptions",
    "RunTarget",
    "batch",
    "delete",
    "deployment",
    "get_app_handle",
    "get_deployment_handle",
    "get_multiplexed_model_id",
    "get_replica_context",
    "ingress",
    "multiplexed",
    "run",
    "run_many",
    "shutdown",
    "shutdown_async",
    "start",
    "status",
]


def __getattr__(name: str) -> object:
    if name == "metrics":
        return importlib.import_module("skate.serve.metrics")
    missing_attribute(__name__, name)
