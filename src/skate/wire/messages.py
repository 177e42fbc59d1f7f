"""Messages between a node and its clients (drivers and workers), its templates, and control."""

from typing import Final

import msgspec

from skate.wire.packets import Packed, Payload

# Resource amounts are whole numbers of this many parts, so that fractions add up exactly.
RESOURCE_PARTS: Final = 10_000

# The exit code of a template in which preloading started a thread, which makes forking unsafe.
TEMPLATE_HAS_THREADS: Final = 97
# In a worker's output, the rest of the line after this names the task or actor that writes next.
LABEL_MARK: Final = b"\0skate:"

Pairs = tuple[tuple[str, str], ...]


class Shape(msgspec.Struct, frozen=True, array_like=True, cache_hash=True):
    """What a task or actor needs from the place where it runs."""

    resources: tuple[tuple[str, int], ...] = ()
    env_vars: Pairs = ()
    # Label selectors in order of preference; the first that some node satisfies applies.
    selectors: tuple[Pairs, ...] = ()
    # Fail, instead of waiting, when no node is suitable.
    must_exist: bool = False


class Job(msgspec.Struct):
    namespace: str
    sys_path: list[str]
    cwd: str
    env_vars: dict[str, str]
    log_to_driver: bool = True
    detach_actors: bool = False
    # A pickled callable that sets up logging in each worker.
    logging_setup: bytes = b""
    id: int = 0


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
    alive: bool = True


class ActorSpec(msgspec.Struct):
    id: int
    job: int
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
    max_restarts: int = 0
    is_async: bool = False
    # How many calls may run at once in each concurrency group; "" is the default group.
    concurrency: dict[str, int] = {}


class Message(msgspec.Struct, array_like=True, tag=True):
    pass


class Request(Message):
    """A message that gets an `Answer`. The id is one of the asking process's, and so routes it."""

    request: int


class Answer(Message):
    request: int


# ---- Joining and leaving


class Configure(Message):
    """The first message to a new node, from the process whose death ends it."""

    node: NodeInfo
    parent_pid: int


class Hello(Message):
    job: Job
    pid: int
    preload: list[str]


class Welcome(Message):
    """Comes with two descriptors: the node's inbox and its shared memory."""

    process: int
    session: bytes
    job: Job
    node: NodeInfo
    env_vars: Pairs = ()


class Goodbye(Message):
    pass


class Ping(Request):
    """Answered once the node has dealt with all that was sent before it."""


class Output(Message):
    """Text for the driver to print: what workers wrote, and notices."""

    text: str
    to_stderr: bool


# ---- Objects


class Share(Message):
    """Make objects known to the node, and hold them. Unfinished ones have no payload."""

    objects: list[tuple[int, Payload | None]]


class Values(Message):
    """Payloads of shared objects: from their owner when they finish, and to those who fetch."""

    objects: list[tuple[int, Payload]]


class Hold(Message):
    ids: list[int]


class Keep(Message):
    """Hold an object until the job ends, for a reference that was pickled out of our sight."""

    id: int


class Drop(Message):
    ids: list[int]


class Fetch(Message):
    ids: list[int]


class Allocate(Request):
    """Create a block, held and pinned by the sender."""

    block: int
    size: int


class Pin(Request):
    blocks: list[int]


class Unpin(Message):
    blocks: list[int]


class Placed(Answer):
    """Where each block is: an offset in shared memory, a file, or the error that says why not."""

    places: list[int | str | Packed]
    # The memory of a new block has not been touched before.
    cold: bool = False


class Forget(Message):
    """Nobody can call this function any more."""

    function: int


class Preload(Message):
    modules: list[str]


# ---- Lines


class OpenTaskLine(Message):
    """Comes with the workers' end of the line."""

    line: int
    shape: Shape


class OpenActorLine(Message):
    """Comes with the actor's end of the line."""

    line: int
    actor: int
    group: str


class CloseLine(Message):
    line: int


class Demand(Message):
    """A line could use this many workers. `depth` counts the tasks that wait for its tasks."""

    line: int
    workers: int
    depth: int


class Covered(Message):
    """The node found a line empty, and will not add to these workers until it is asked again."""

    line: int
    workers: int


class Deliver(Message):
    """A reply that goes through the node, which makes the caller a holder of `gifts` on the way."""

    line: int
    packet: bytes
    gifts: list[int]


class AttemptLost(Message):
    """The worker that last took this ticket from the line has died."""

    line: int
    ticket: int
    reason: str


class LineBroken(Message):
    """Nothing will read this line again. Calls up to ticket `started` may have run."""

    line: int
    error: Packed
    started: int = 0
    # The actor is restarting, so a new line will reach it.
    reopen: bool = False


class Cancel(Message):
    line: int
    ticket: int
    force: bool
    recursive: bool


class CancelAtOwner(Message):
    """A borrower of a reference asks the process that made it to cancel its call."""

    id: int
    force: bool
    recursive: bool


class Consumed(Message):
    """The caller has read this many items of a stream."""

    line: int
    ticket: int
    count: int


# ---- Workers


class Grant(Message):
    """Take tasks from this line, which comes along, until recalled."""

    line: int
    depth: int
    resources: tuple[tuple[str, int], ...]
    devices: tuple[int, ...]


class Recall(Message):
    """Give up the lease on finding the line empty, or between tasks after a monotonic time."""

    deadline: float


class Released(Message):
    leaving: bool = False


class Lend(Message):
    """The running task has begun, or ceased, to wait, and so to lend out its CPU."""

    waiting: bool


class BecomeActor(Message):
    spec: ActorSpec
    restarts: int
    devices: tuple[int, ...]


class Attach(Message):
    """Serve this line, which comes along, and note the calls started in the cell `mark`."""

    line: int
    group: str
    mark: int
    cancelled: list[int]


class Constructed(Message):
    pass


class Retire(Message):
    """Exit in good order; if `patient`, only after the work that others wait for."""

    patient: bool


class Leaving(Message):
    """An actor is about to exit on purpose, and is not to be restarted."""

    reason: str
    init_failed: bool = False


# ---- Templates


class Fork(Message):
    """Comes with the new worker's events and orders sockets, stdout, stderr and the board."""

    process: int
    slot: int
    preload: list[str]


class Forked(Message):
    process: int
    pid: int
    error: str = ""


class Reap(Message):
    pid: int


class Reaped(Message):
    pid: int
    exit_code: int


# ---- Control, asked by clients through their node


class CreateActor(Request):
    spec: ActorSpec


class FindActor(Request):
    name: str
    namespace: str


class ActorFound(Answer):
    """The actor that has a name; 0 if none. After `CreateActor`, another id means it was taken."""

    actor: int
    interface: bytes


class KillActor(Request):
    actor: int
    no_restart: bool


class ListActors(Request):
    pass


class ActorNames(Answer):
    # Pairs of namespace and name.
    names: list[tuple[str, str]]


class ListNodes(Request):
    pass


class Nodes(Answer):
    nodes: list[NodeInfo]
    available: dict[str, int] = {}


# ---- Control and nodes


class StartActor(Message):
    spec: ActorSpec
    restarts: int


class StopActor(Message):
    actor: int
    graceful: bool


class ActorExited(Message):
    actor: int
    restarts: int
    reason: str
    may_restart: bool
    init_failed: bool = False


class ActorUnreferenced(Message):
    actor: int


class OwnerDied(Message):
    process: int


class JobEnded(Message):
    job: int


class Notice(Message):
    """Something that a job's user should know."""

    job: int
    text: str


class WatchActor(Message):
    """Ask for an `ActorDown` if the actor is dead already, or when it next goes down."""

    actor: int


class ActorDown(Message):
    actor: int
    error: Packed
    restarting: bool
