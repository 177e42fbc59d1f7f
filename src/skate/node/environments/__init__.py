"""Runtime environments on a node: setting each up once, and letting go of it when it is unused."""

import functools
import os
import time
from typing import TYPE_CHECKING, Final, NamedTuple

from skate.exceptions import RuntimeEnvSetupError
from skate.wire.control_messages import KeyValue, KvGet
from skate.wire.records import PACKAGES, Env

if TYPE_CHECKING:
    from skate.node.environments.files import Workshop
    from skate.node.node import Node

_UNUSED_SECONDS: Final = 30.0


class Prepared(NamedTuple):
    working_dir: str = ""
    # What goes in front of the module search path, and of PATH.
    search_path: tuple[str, ...] = ()
    programs: str = ""
    # The descriptor whose lock keeps other nodes of this machine from evicting the packages.
    lock: int | None = None


class Environments:
    def __init__(self, node: "Node") -> None:
        self._node = node
        # None while it is being set up.
        self._prepared: dict[Env, Prepared | None] = {}
        self._used_at: dict[Env, float] = {}

    @functools.cached_property
    def _workshop(self) -> "Workshop":
        from skate.node.environments.files import Workshop

        return Workshop(self._node.info)

    def get(self, env: Env) -> Prepared | None:
        """Return an environment if it is ready. If not, see that it is being set up."""
        if not env.packages and not env.requirements:
            return Prepared()
        if env not in self._prepared:
            self._prepared[env] = None
            self._download(env, [u for u in env.packages if u.startswith("gcs://")], {})
        self._used_at[env] = time.monotonic()
        return self._prepared[env]

    def evict_unused(self, in_use: set[Env]) -> bool:
        """Say whether any is left that may be evicted later."""
        now = time.monotonic()
        self._used_at.update(dict.fromkeys(in_use & self._used_at.keys(), now))
        idle = [env for env, prepared in self._prepared.items() if prepared and env not in in_use]
        for env in idle:
            if now - self._used_at[env] > _UNUSED_SECONDS:
                self._forget(env)
        return bool(idle)

    def close(self) -> None:
        if self._prepared:
            self._workshop.stop()

    def _forget(self, env: Env) -> None:
        prepared = self._prepared.pop(env)
        del self._used_at[env]
        if prepared and prepared.lock is not None:
            os.close(prepared.lock)
        needed = {uri for other in self._prepared for uri in other.packages}
        self._workshop.discard(set(env.packages) - needed)

    def _download(self, env: Env, uris: list[str], contents: dict[str, bytes | None]) -> None:
        node = self._node
        if missing := [uri for uri in uris if uri not in contents and not self._workshop.has(uri)]:

            def on_value(answer: KeyValue) -> None:
                self._download(env, uris, contents | {missing[0]: answer.value})

            node.ask_control(KeyValue, on_value, KvGet, PACKAGES, missing[0].encode())
        else:
            build = functools.partial(self._workshop.prepare, env, contents)
            node.loop.in_thread(build, functools.partial(self._on_built, env))

    def _on_built(self, env: Env, result: Prepared | Exception) -> None:
        self._node.scheduler.stale = True
        if isinstance(result, Prepared):
            self._prepared[env], self._used_at[env] = result, time.monotonic()
            return
        self._forget(env)
        error = RuntimeEnvSetupError(f"The runtime environment could not be set up: {result}")
        self._node.dispatch.fail_waiting(lambda kind: kind.env == env, error)
