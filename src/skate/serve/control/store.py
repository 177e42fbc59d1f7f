"""The controller's checkpoint, and the pickled code of deployments, in the cluster's store.

It is MessagePack, since JSON would turn the integer keys of a `user_config` into strings.
"""

from typing import Final

import msgspec

from skate.engine import kv
from skate.serve.config import HTTPOptions, LoggingConfig, ProxyLocation
from skate.serve.control.application import App, Origin
from skate.serve.traffic.protocol import NAMESPACE

FORMAT: Final = 1
_KEY: Final = "checkpoint"


class ProxyRecord(msgspec.Struct):
    node: str
    host: str


class State(msgspec.Struct):
    """All that a controller needs in order to go on where the last one stopped."""

    http: HTTPOptions
    proxy_location: ProxyLocation
    logging: LoggingConfig | None = None
    target_capacity: float | None = None
    apps: dict[str, App] = msgspec.field(default_factory=dict)
    # By the name of the actor.
    proxies: dict[str, ProxyRecord] = msgspec.field(default_factory=dict)
    # That of the last config file.
    origin: Origin | None = None
    shutting_down: bool = False
    format: int = FORMAT


class _Header(msgspec.Struct):
    format: int


def decode(checkpoint: bytes) -> State:
    if (found := msgspec.msgpack.decode(checkpoint, type=_Header).format) > FORMAT:
        raise ValueError(f"Serve's checkpoint has format {found}; this skate reads up to {FORMAT}")
    return msgspec.msgpack.decode(checkpoint, type=State)


class Store:
    def __init__(self) -> None:
        self._saved = kv._internal_kv_get(_KEY, namespace=NAMESPACE)
        self._codes = {key.decode() for key in kv._internal_kv_list("code/", namespace=NAMESPACE)}

    def load(self) -> State | None:
        return decode(self._saved) if self._saved else None

    def add_codes(self, codes: dict[str, bytes]) -> None:
        for key, code in codes.items():
            kv._internal_kv_put(key, code, namespace=NAMESPACE)
            self._codes.add(key)

    def save(self, state: State) -> None:
        if (checkpoint := msgspec.msgpack.encode(state)) == self._saved:
            return
        kv._internal_kv_put(_KEY, checkpoint, namespace=NAMESPACE)
        self._saved = checkpoint
        rollouts = [rollout for app in state.apps.values() for rollout in app.rollouts.values()]
        self._keep_codes({v.code for r in rollouts for v in (r.wanted, r.good) if v})

    def erase(self) -> None:
        self._keep_codes(set())
        kv._internal_kv_del(_KEY, namespace=NAMESPACE)

    def _keep_codes(self, used: set[str]) -> None:
        for key in self._codes - used:
            kv._internal_kv_del(key, namespace=NAMESPACE)
        self._codes &= used
