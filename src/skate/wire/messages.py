"""Messages between a node and its clients (drivers and workers), and its templates."""

import enum
from typing import Final

import msgspec

from skate.wire.packets import Packed, Payload
from skate.wire.records import ActorSpec, Env, Job, NodeInfo, Shape

# The exit code of a template in which preloading started a thread, which makes forking unsafe.
TEMPLATE_HAS_THREADS: Final = 97
# In a worker's output, the rest of the line after this has the id and name of who writes next.
LABEL_MARK: Final = b"\0skate:"


class Message(msgspec.Struct, array_like=True, tag=True):
    pass


class Request(Message):
    """A message that gets an `Answer`. The id is one of the asking process's, and so routes it."""

    request: int


class Answer(Message):
    request: int


# ---- Joining and leaving


class Security(msgspec.Struct):
    tls: bool = True
    # The user's own certificate and key, in place of a generated pair.
    cert_path: str = ""
    key_path: str = ""


class ConfigureNode(Message):
    """The first message to a new node's process."""

    node: NodeInfo
    # The address of control; empty for a cluster of one, with control in the same process.
    address: str = ""
    # The process whose death ends it, if any.
    parent_pid: int = 0
    security: Security = msgspec.field(default_factory=Security)
    has_own_log: bool = False


class ConfigureControl(Message):
    host: str
    port: int
    # Where `open_storage` finds the state.
    storage: str
    # A node that is silent for this many seconds is dead.
    node_timeout: float = 10.0
    parent_pid: int = 0
    security: Security = msgspec.field(default_factory=Security)
    has_own_log: bool = False


class Launched(Message):
    """A new process's answer to its configuration."""

    address: str = ""
    node: NodeInfo | None = None
    error: Packed | None = None


class Hello(Message):
    job: Job
    entrypoint: str = ""
    submission_id: str = ""


class Welcome(Message):
    """Comes with two descriptors: the node's inbox and its shared memory."""

    process: int
    session: bytes
    job: Job
    node: NodeInfo
    env: Env
    # The cluster's address; empty in a cluster of one.
    address: str = ""


class MoreIds(Message):
    """The sender has used up its ids, and goes on with those of another process number."""

    process: int


class Goodbye(Message):
    pass


class Ping(Request):
    """Answered once the node has dealt with all that was sent before it."""


class Output(Message):
    """Text for the driver to print: what workers wrote, and notices."""

    text: str
    to_stderr: bool
    job: int = 0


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
    """Nobody can call this function, or holds this result of the receiver's, any more."""

    id: int


class Rebuild(Request):
    """Ask the owner of a task for a reference to a new copy of the result that was in `block`."""

    task: int
    block: int


class Rebuilding(Answer):
    """The new reference, which the asker is made a holder of; or 0, and why there is none."""

    ref: int
    problem: str = ""


class Preload(Message):
    modules: list[str]
    # Also start the job's first workers, ahead of need.
    warm_up: bool = False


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
    tasks: int


class Backlog(Message):
    """How many unanswered tasks each of the sender's lines has now."""

    tasks: dict[int, int]


class ReportAgain(Message):
    """Control may have restarted, and its task table does not outlast that."""


class Covered(Message):
    """The node found a line empty, and will not add to these workers until it is asked again."""

    line: int
    workers: int


class Deliver(Message):
    """Replies that go through nodes, which make the caller a holder of `gifts` on the way."""

    line: int
    packets: list[bytes]
    gifts: list[int]
    # Where the calls ran, if not on the caller's node.
    node: int = 0


class Returned(Message):
    """These tasks went to another node and found no worker there. They have not started."""

    line: int
    tickets: list[int]


class Cause(enum.IntEnum):
    CRASH = 0
    NODE = 1
    TIMEOUT = 2
    MEMORY = 3
    # It was ended to leave memory to other tasks, and is not to blame.
    CROWDED = 4


class AttemptLost(Message):
    """The worker that last took this ticket from the line has died."""

    line: int
    ticket: int
    reason: str
    cause: Cause = Cause.CRASH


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
    shape: Shape
    devices: tuple[int, ...]


class Recall(Message):
    """Give up the lease on finding the line empty, or between tasks after a monotonic time."""

    deadline: float


class Released(Message):
    leaving: bool = False


class Lend(Message):
    """The running task has begun, or ceased, to wait, and so to lend out its CPU."""

    waiting: bool


class Deadline(Message):
    """The task that has just started may run for this long."""

    ticket: int
    seconds: float


class SettingUp(Message):
    """The environment's hook has begun, or has ended well. A death meanwhile is its failure."""

    under_way: bool
    traceback: str = ""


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
    working_dir: str
    # The folder of the environment's own packages.
    site: str


class Forked(Message):
    process: int
    pid: int
    error: str = ""


class Reap(Message):
    pid: int


class Reaped(Message):
    pid: int
    exit_code: int
