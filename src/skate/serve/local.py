"""Local testing: an application's replicas as objects in this process, with no runtime."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any

from skate.serve import handle
from skate.serve.context import DeploymentID, ReplicaID
from skate.serve.control.build import build
from skate.serve.deployment import Application
from skate.serve.traffic import home
from skate.serve.traffic.directory import Directory
from skate.serve.traffic.protocol import Key, Member, Membership, QueueLimit
from skate.serve.traffic.replica import Replica
from skate.serve.traffic.router import Router
from skate.serve.traffic.servable import Servable


class _OneReplica(Directory):
    def __init__(self, replica: Replica, capacity: int) -> None:
        self._membership = Membership((Member("local", replica, capacity),))

    def exchange_with(self, replica: Replica) -> Callable[..., Any]:
        return lambda *args: home.spawn(replica.exchange(*args))

    async def follow(self, key: Key) -> AsyncIterator[Any]:
        yield self._membership
        await asyncio.Event().wait()

    async def queue_limit(self, key: Key) -> QueueLimit:
        return QueueLimit()

    async def report(self, key: Key, router: bytes, load: float, queued: int, new: int) -> None:
        """There is no controller to tell."""


def run_locally(app: Application, name: str) -> handle.DeploymentHandle[Any]:
    # A name that no application on a cluster has, nor an earlier local one.
    unique_name = f"{name}-local-{len(handle.local_routers)}"
    blueprint, codes = build(app, unique_name)
    for deployment, version in blueprint.versions({}, None).items():
        replica = Replica(ReplicaID("local", DeploymentID(deployment, name)))
        servable = Servable.load(codes[version.code])
        asyncio.run_coroutine_threadsafe(
            replica.construct(servable, version.config), home.loop()
        ).result()
        directory = _OneReplica(replica, version.config.max_ongoing_requests)
        key = (unique_name, deployment)
        handle.local_routers[key] = Router(key, directory)
    return handle.DeploymentHandle(blueprint.parts[-1].name, unique_name)
