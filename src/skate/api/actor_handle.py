"""Handles on actors, and their methods."""

import functools
import pickle
from typing import Any, Generic, NamedTuple, Self, TypeVar

from skate.api import options as opts
from skate.api import session
from skate.api.calling import RemoteCallable
from skate.api.signatures import Signature
from skate.exceptions import ActorHandleNotFoundError
from skate.runtime.calls import Callee
from skate.runtime.core import Core
from skate.runtime.object_ref import new_ref
from skate.runtime.references import Ref
from skate.wire.ids import ActorID
from skate.wire.packets import NOTHING, encode
from skate.wire.records import TaskKind

T_co = TypeVar("T_co", covariant=True)

# The origin of a token that nobody counts.
_WEAK = -3


class Method(NamedTuple):
    signature: Signature
    is_generator: bool
    options: opts.Options


class Interface(NamedTuple):
    """All that a caller must know of an actor, without importing its class."""

    class_name: str
    methods: dict[str, Method]
    ordered: bool
    max_task_retries: int
    max_pending_calls: int
    concurrency_groups: tuple[str, ...]
    enable_task_events: bool = True


@functools.lru_cache(maxsize=512)
def _load(interface: bytes) -> Interface:
    loaded: Interface = pickle.loads(interface)
    return loaded


def live_token(token: Ref, core: Core) -> int:
    if token._core is not core:
        raise ActorHandleNotFoundError("This actor belongs to a runtime that has been shut down.")
    return token._id


def weak_token(actor: int) -> Ref:
    """Return a token that does not keep its actor alive, here or wherever it is sent."""
    return new_ref(session.core(), actor, _WEAK, NOTHING)


class _WeakToken(NamedTuple):
    actor: int

    def __reduce__(self) -> tuple[Any, ...]:
        return weak_token, (self.actor,)


def _portable(token: Ref) -> object:
    return _WeakToken(token._id) if token._origin == _WEAK else token


class ActorMethod(RemoteCallable[..., Any]):
    def __init__(self, token: Ref, interface: bytes, method: str, options: opts.Options) -> None:
        self._token = token
        self._interface = interface
        self._method_name = method
        self._options = options
        loaded = _load(interface)
        self._name = f"{loaded.class_name}.{method}"
        self._signature = loaded.methods[method].signature

    def options(self, **options: Any) -> "ActorMethod":
        """Return the same method with some options changed."""
        options = {**self._options, **opts.checked(opts.METHOD, options, "an actor's method")}
        return ActorMethod(self._token, self._interface, self._method_name, options)

    def bind(self, /, *args: Any, **kwargs: Any) -> Any:
        """Return a `ClassMethodNode` for this call, or one for each of several results."""
        from skate.dag.class_node import bind_to_handle

        name, actor = self._method_name, ActorHandle[Any](self._token, self._interface)
        options = {**_load(self._interface).methods[name].options, **self._options}
        return bind_to_handle(actor, name, args, kwargs, options)

    def _prepare(self, core: Core) -> Callee:
        interface = _load(self._interface)
        method = interface.methods[self._method_name]
        options = {**method.options, **self._options}
        num_returns, call_options = opts.call_options(options, self._name, method.is_generator)
        group = opts.given(options, "concurrency_group", "")
        if group not in interface.concurrency_groups:
            raise ValueError(f"{interface.class_name} has no concurrency group {group!r}")
        line = core.caller.actor_line(live_token(self._token, core), group, interface.ordered)
        name = options.get("name") or self._name
        kind = TaskKind(core.job.id, core.process, "ACTOR_TASK", self._name, name, self._token._id)
        return Callee(
            line,
            self._method_name,
            self._name,
            call_options,
            num_returns,
            int(opts.given(options, "max_task_retries", interface.max_task_retries)),
            self._token,
            encode(kind),
            interface.max_pending_calls,
            opts.given(options, "enable_task_events", interface.enable_task_events),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorMethod, (
            _portable(self._token),
            self._interface,
            self._method_name,
            self._options,
        )


class ActorHandle(Generic[T_co]):
    """Calls an actor's methods. Unless it is detached, an actor ends with its last handle."""

    def __init__(self, token: Ref, interface: bytes) -> None:
        # A reference to an empty object with the actor's id, so that handles are counted like any
        # reference. The names are long so as not to hide a method's.
        self._skate_token = token
        self._skate_interface = interface

    @property
    def _actor_id(self) -> ActorID:
        return ActorID.of(self._skate_token._id, self._skate_token._core.session)

    _ray_actor_id = _actor_id

    def __getattr__(self, name: str) -> ActorMethod:
        if name.startswith("_skate_"):
            raise AttributeError(name)
        interface = _load(self._skate_interface)
        if name not in interface.methods:
            raise AttributeError(f"The actor {interface.class_name} has no method {name!r}")
        method = vars(self)[name] = ActorMethod(self._skate_token, self._skate_interface, name, {})
        return method

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *_load(self._skate_interface).methods})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ActorHandle) and other._actor_id == self._actor_id

    def __hash__(self) -> int:
        return hash(self._skate_token._id)

    def __repr__(self) -> str:
        return f"Actor({_load(self._skate_interface).class_name}, {self._actor_id.hex()})"

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorHandle, (_portable(self._skate_token), self._skate_interface)
