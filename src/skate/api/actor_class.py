"""Classes whose instances run as actors; and finding and ending actors."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar, overload

import cloudpickle

from skate.api import options as opts
from skate.api import session
from skate.api.actor_handle import ActorHandle, Interface, Method, live_token
from skate.api.published import Published
from skate.api.signatures import Signature
from skate.exceptions import ActorAlreadyExistsError
from skate.runtime import current
from skate.runtime.actor_host import BUILT_IN_METHODS
from skate.runtime.arguments import pack_arguments
from skate.runtime.core import Core
from skate.runtime.journal import shown_arguments
from skate.runtime.object_ref import new_ref
from skate.wire.control_messages import ActorFound, CreateActor, FindActor, KillActor
from skate.wire.messages import Answer
from skate.wire.packets import NOTHING
from skate.wire.records import ActorSpec

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_ASYNC_CONCURRENCY = 1000


class _Description:
    """What inspection finds in a class, done once for all its `.options()` variants."""

    def __init__(self, cls: type) -> None:
        members = {name: inspect.getattr_static(cls, name, None) for name in dir(cls)}
        self.methods: dict[str, Method] = {}
        self.is_async = False
        for name, member in (members | BUILT_IN_METHODS).items():
            function = getattr(member, "__func__", member)
            if not inspect.isfunction(function) and not inspect.isfunction(
                inspect.unwrap(function)
            ):
                continue
            signature = Signature(function, skip_self=not isinstance(member, staticmethod))
            options = getattr(function, "_method_options", {})
            streams = opts.is_generator(function) or opts.is_generator(inspect.unwrap(function))
            self.methods[name] = Method(signature, streams, options)
            self.is_async |= inspect.iscoroutinefunction(function)
            self.is_async |= inspect.isasyncgenfunction(function)
        has_init = inspect.isfunction(members["__init__"])
        self.constructor = Signature(members["__init__"], True) if has_init else Signature(cls)


class ActorClass(Generic[T]):
    """What `@remote` makes of a class."""

    def __init__(self, cls: type[T], options: opts.Options) -> None:
        self._published = Published(cls)
        self._description = _Description(cls)
        self._options = opts.checked(opts.ACTOR, options, "an actor")
        self.__doc__ = cls.__doc__

    @property
    def __ray_actor_class__(self) -> type[T]:
        cls: type[T] = self._published.code
        return cls

    __wrapped__ = __ray_actor_class__

    def options(self, **options: Any) -> "ActorClass[T]":
        """Return the same class with some options changed."""
        if "concurrency_groups" in options:
            raise ValueError("concurrency_groups can be set only in @remote, not in .options()")
        variant: ActorClass[T] = object.__new__(type(self))
        vars(variant).update(vars(self))
        vars(variant).pop("_interface", None)
        variant._options = self._options | opts.checked(opts.ACTOR, options, "an actor")
        return variant

    def remote(self, /, *args: Any, **kwargs: Any) -> ActorHandle[T]:
        """Start an actor, and return a handle to it at once."""
        options, class_name = self._options, self._published.name
        self._description.constructor.check(class_name, args, kwargs)
        name, reuse = options.get("name"), options.get("get_if_exists")
        if name == "" or options.get("namespace") == "":
            raise ValueError("An actor's name and namespace cannot be empty")
        if reuse and not name:
            raise ValueError("get_if_exists needs a name")
        core = session.core()
        namespace = options.get("namespace") or core.job.namespace
        if name and reuse and (existing := _find(core, name, namespace)):
            return existing
        interface, code = self._interface, self._published.ref(core)
        payload, kept, dependencies = pack_arguments(core, class_name, args, kwargs)
        token = new_ref(core, core.next_id(), 0, NOTHING)
        core.refs.share([token, *dependencies])
        # An actor holds a CPU only if it names some resource other than memory.
        sized = any(options.get(key) for key in ("num_gpus", "resources", "accelerator_type"))
        lifetime = options.get("lifetime")
        detached = lifetime == "detached" if lifetime else core.job.detach_actors
        creator = current.executor.actor if current.executor else None
        spec = ActorSpec(
            id=token._id,
            job=core.job,
            owner=core.process,
            class_name=class_name,
            class_key=code._id,
            args=payload,
            dependencies=[ref._id for ref in dependencies],
            shape=opts.shape_of(options, int(sized), core.env),
            interface=interface,
            name=name or "",
            namespace=namespace,
            detached=detached,
            outlives_job=detached or bool(creator and creator.outlives_job),
            shown_args=shown_arguments(payload, args, kwargs),
            parent=core.caller.count_child(),
            max_restarts=int(opts.given(options, "max_restarts", 0)),
            is_async=self._description.is_async,
            concurrency=self._concurrency(),
        )
        if not name:
            core.link.post(CreateActor(core.next_id(), spec))
            return ActorHandle(token, interface)
        holder = core.link.ask(ActorFound, CreateActor, spec)
        del kept
        if holder.actor != token._id and not reuse:
            raise ActorAlreadyExistsError(
                f"The name {name!r} is taken in the namespace {namespace!r}; "
                "use get_actor, get_if_exists=True or another name"
            )
        return _handle(core, holder)

    def _concurrency(self) -> dict[str, int]:
        default = _ASYNC_CONCURRENCY if self._description.is_async else 1
        limit = int(opts.given(self._options, "max_concurrency", default))
        return {"": limit, **opts.given(self._options, "concurrency_groups", {})}

    @functools.cached_property
    def _interface(self) -> bytes:
        options, concurrency = self._options, self._concurrency()
        concurrent = self._description.is_async or concurrency[""] > 1
        out_of_order = opts.given(options, "allow_out_of_order_execution", concurrent)
        if concurrent and not out_of_order:
            raise ValueError("allow_out_of_order_execution must be True in a concurrent actor")
        interface = Interface(
            self._published.name,
            self._description.methods,
            not out_of_order,
            opts.given(options, "max_task_retries", 0),
            int(opts.given(options, "max_pending_calls", -1)),
            tuple(concurrency),
            opts.given(options, "enable_task_events", True),
        )
        pickled: bytes = cloudpickle.dumps(interface)
        return pickled

    def bind(self, /, *args: Any, **kwargs: Any) -> Any:
        """Return a `ClassNode`, which stands for this actor in a graph."""
        from skate.dag import ClassNode

        return ClassNode(self, args, kwargs, self._options)

    def __getattr__(self, name: str) -> Any:
        """Give the class's own constants, and static and class methods."""
        if "_published" not in vars(self) or (name.startswith("__") and name != "__name__"):
            raise AttributeError(name)
        return getattr(self._published.code, name)

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        name = self._published.name
        raise TypeError(f"{name} is an actor class; create one as {name}.remote(...)")

    def __mro_entries__(self, bases: object) -> NoReturn:
        raise TypeError(
            f"Cannot inherit from the actor class {self._published.name}; "
            "inherit from a plain class, and apply @remote to the subclass"
        )

    def __repr__(self) -> str:
        return f"<actor class {self._published.name}>"


@overload
def method(function: F, /) -> F: ...
@overload
def method(**options: Any) -> Callable[[F], F]: ...
def method(function: Any = None, /, **options: Any) -> Any:
    """Set options of one method of an actor class."""
    options = opts.checked(opts.METHOD, options, "an actor's method")

    def annotate(function: F) -> F:
        getattr(function, "__func__", function)._method_options = options  # type: ignore[union-attr]
        return function

    return annotate if function is None else annotate(function)


def get_actor(name: str, namespace: str | None = None) -> ActorHandle[Any]:
    """Return a handle to the actor with this name, in the job's own namespace by default."""
    for what, text in (("name", name), ("namespace", "-" if namespace is None else namespace)):
        if not isinstance(text, str):
            raise TypeError(f"An actor's {what} is a string, not {type(text).__name__}")
        if not text:
            raise ValueError(f"An actor's {what} cannot be empty")
    core = session.core()
    namespace = namespace or core.job.namespace
    if handle := _find(core, name, namespace):
        return handle
    raise ValueError(f"No living actor is named {name!r} in the namespace {namespace!r}")


def kill(actor: ActorHandle[Any], *, no_restart: bool = True) -> None:
    """Kill an actor at once. Its unanswered calls fail, and no exit handler of it runs."""
    if not isinstance(actor, ActorHandle):
        raise ValueError(f"kill takes an actor's handle, not {type(actor).__name__}; see cancel")
    core = session.core()
    core.link.ask(Answer, KillActor, live_token(actor._skate_token, core), bool(no_restart))


def _find(core: Core, name: str, namespace: str) -> ActorHandle[Any] | None:
    found = core.link.ask(ActorFound, FindActor, name, namespace)
    return _handle(core, found) if found.actor else None


def _handle(core: Core, found: ActorFound) -> ActorHandle[Any]:
    token = core.refs.adopt_one(found.actor)
    core.link.post()
    return ActorHandle(token, found.interface)
