"""The things that messages are about. Control stores some: add fields, but change none."""

import functools
from typing import Final

import msgspec

from skate.wire.packets import Payload

# Resource amounts are whole numbers of this many parts, so that fractions add up exactly.
RESOURCE_PARTS: Final = 10_000

Pairs = tuple[tuple[str, str], ...]
Amounts = tuple[tuple[str, int], ...]


# The key-value space of uploaded packages, by URI, and how large one may be.
PACKAGES: Final = b"packages"
# The space whose keys are packages to keep although no job uses them yet.
PACKAGE_PINS: Final = b"package-pins"
PACKAGE_LIMIT: Final = 512 << 20


def user_space(namespace: bytes) -> bytes:
    """Name a key-value space apart from skate's own."""
    return b"user:" + namespace


class Env(msgspec.Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """A runtime environment, with what it inherits, and with URIs in place of local files."""

    env_vars: Pairs = ()
    working_dir: str = ""
    py_modules: tuple[str, ...] = ()
    requirements: tuple[str, ...] = ()
    constraints: tuple[str, ...] = ()
    install_options: tuple[str, ...] = ()
    py_executable: tuple[str, ...] = ()
    # The hook's dotted name, or else the hook itself.
    setup_hook: str = ""
    pickled_hook: bytes = b""
    setup_timeout: float = 600.0

    @property
    def packages(self) -> tuple[str, ...]:
        return (self.working_dir, *self.py_modules) if self.working_dir else self.py_modules


class Shape(msgspec.Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """What a task or actor needs from the place where it runs."""

    resources: Amounts = ()
    env: Env = Env()
    # Label selectors in order of preference; the first that some node satisfies applies.
    selectors: tuple[Pairs, ...] = ()
    # Fail, instead of waiting, when no node is suitable.
    must_exist: bool = False
    spread: bool = False
    # The placement group, its bundle or -1 for any, and whether children run in the group too.
    group: str = ""
    bundle: int = -1
    capture: bool = False
    # The node that has most of the arguments.
    near: int = 0
    # Its tasks have no retries, so they are the last to be ended when memory runs short.
    once: bool = False


class Job(msgspec.Struct):
    namespace: str
    sys_path: list[str]
    cwd: str
    env: Env = Env()
    log_to_driver: bool = True
    detach_actors: bool = False
    # The driver runs under `skate run`, so its workers must know skate as `ray` too.
    as_ray: bool = False
    # A pickled callable that sets up logging in each worker.
    logging_setup: bytes = b""
    id: int = 0
    # The driver's process number, and so its node.
    driver: int = 0


def is_internal(namespace: str) -> bool:
    """Say whether a job is one of skate's own, whose calls would only confuse its users."""
    return namespace.startswith("_ray_internal_")


class JobRecord(msgspec.Struct):
    """What people are shown of a job, also after its end."""

    id: int
    namespace: str
    env: Env
    driver: int
    pid: int
    entrypoint: str
    submission_id: str
    started: float
    ended: float = 0.0


DRAINED: Final = "was drained"


class NodeInfo(msgspec.Struct):
    id: str
    ip: str
    hostname: str
    resources: dict[str, int]
    labels: dict[str, str]
    # How CUDA names each of the node's GPUs, and whether CUDA_VISIBLE_DEVICES gave those names.
    devices: list[str]
    devices_inherited: bool
    store_size: int
    temp_dir: str
    spill_dir: str
    name: str = ""
    is_head: bool = True
    # It was started for a driver on a machine with no node, and ends with that driver.
    serves_one_driver: bool = False
    port: int = 0
    pid: int = 0
    # Given by control, and part of every id made on the node.
    number: int = 0
    # Why it is dead; empty while it lives.
    death: str = ""

    @property
    def was_drained(self) -> bool:
        return self.death == DRAINED


class ActorSpec(msgspec.Struct):
    id: int
    job: Job
    # The process that it ends with.
    owner: int
    class_name: str
    # The key of the published class.
    class_key: int
    args: Payload
    # The top-level reference arguments, which the actor reads itself once they are ready.
    dependencies: list[int]
    shape: Shape
    # What a handle needs to know about the class, pickled.
    interface: bytes
    name: str = ""
    namespace: str = ""
    detached: bool = False
    # It is detached, or descends from an actor that is.
    outlives_job: bool = False
    max_restarts: int = 0
    is_async: bool = False
    # How many calls may run at once in each concurrency group; "" is the default group.
    concurrency: dict[str, int] = {}
    # For the task table: the arguments as it shows them, and the parent's id and counter.
    shown_args: bytes = b""
    parent: tuple[int, int] = (0, 0)
    # The class itself, added by the creator's node so that any node can restart the actor.
    code: Payload = b""


class GroupSpec(msgspec.Struct):
    """A placement group as it was asked for."""

    id: str
    job: int
    # The actor that it ends with, if an actor made it.
    owner_actor: int
    bundles: list[Amounts]
    selectors: list[Pairs]
    strategy: str
    name: str = ""
    namespace: str = ""
    detached: bool = False


class Group(msgspec.Struct):
    spec: GroupSpec
    state: str = "PENDING"
    # The node of each bundle that is reserved, or is being reserved.
    nodes: dict[int, int] = {}


class TaskKind(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """The part of a task's spec that all calls of one function, from one process, share."""

    job: int
    owner: int
    type: str
    function: str
    name: str
    actor: int = 0
    resources: Amounts = ()
    selectors: tuple[Pairs, ...] = ()
    group: str = ""
    bundle: int = -1


kind_of = functools.lru_cache(4096)(msgspec.msgpack.Decoder(TaskKind).decode)

# A task's states, in the order in which one attempt may pass through them.
TASK_STATES: Final = (
    "PENDING_ARGS_AVAIL",
    "PENDING_NODE_ASSIGNMENT",
    "SUBMITTED_TO_WORKER",
    "RUNNING",
    "LOST",
    "FAILED",
    "FINISHED",
)
WAITING, QUEUED, SUBMITTED, RUNNING, LOST, FAILED, FINISHED = range(len(TASK_STATES))


class TaskRow(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """A task in the task table."""

    id: int
    # An encoded `TaskKind`.
    kind: bytes
    # The pickled arguments, in which large ones are only described.
    args: bytes
    parent: int
    parent_counter: int
    state: int
    actor_counter: int = 0
    node: int = 0
    # When its latest attempt ran, and in which process.
    began: float = 0.0
    ended: float = 0.0
    worker: int = 0
    pid: int = 0
    dependencies: tuple[int, ...] = ()
    # Set when there are several.
    returns: tuple[int, ...] = ()
    # The blocks that hold its large results.
    blocks: tuple[int, ...] = ()
    attempt: int = 0
    # Set when it is not the id.
    ticket: int = 0
    spillbacks: int = 0
    error: str = ""
    error_kind: str = ""
    # Why its last few attempts were retried.
    retried_for: tuple[str, ...] = ()
    # When it was first seen unfinished.
    created: float = 0.0
