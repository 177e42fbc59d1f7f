"""Messages with which readers look inside a cluster, and the autoscaler drains a node.

What only nodes know is gathered by a *survey*: control puts a `Question` to the nodes, and a node
puts to its processes what only they know. Nothing is gathered unless somebody asks.
"""

from typing import Literal

import msgspec

from skate.wire.control_messages import ControlRequest
from skate.wire.messages import Answer, Message
from skate.wire.records import Amounts, JobRecord, Shape

# ---- What control knows


class GetSession(ControlRequest):
    pass


class Session(Answer):
    session: bytes


class GetActors(ControlRequest):
    pass


class ActorSummary(msgspec.Struct, array_like=True):
    id: int
    job: int
    class_name: str
    name: str
    namespace: str
    detached: bool
    shape: Shape
    dependencies: list[int]
    state: str
    started: bool
    held: Amounts
    node: int
    pid: int
    restarts: int
    # Why its last incarnation ended.
    error: str
    created: float
    ended: float = 0.0

    @property
    def ended_on_purpose(self) -> bool:
        return self.state == "DEAD" and is_deliberate(self.error)


def is_deliberate(death: str) -> bool:
    """Say whether the text of an actor's death tells of no fault."""
    causes = ("no handle to it", "ended with its job", "`kill`", "exit_actor()", "was removed")
    return any(cause in death.partition("\n")[0] for cause in causes)


class ActorSummaries(Answer):
    actors: list[ActorSummary]


class GetJobs(ControlRequest):
    pass


class JobRecords(Answer):
    jobs: list[JobRecord]


class CountTasks(ControlRequest):
    pass


class TaskCounts(Answer):
    # The job, the type, the name, and a count for each state.
    counts: list[tuple[int, str, str, list[int]]]


# ---- Surveys


Topic = Literal[
    "machine", "processes", "objects", "calls", "stacks", "debug", "logs", "log", "metrics"
]


class Question(msgspec.Struct, omit_defaults=True):
    topic: Topic
    # Ask this process alone.
    pid: int = 0
    # The name of a log, or a command for a debugger.
    text: str = ""
    # The object, the task whose part of a log is wanted, or the thread that is being debugged.
    about: int = 0
    # How many last lines of a log, or -1 for all; or else from where in it to go on.
    tail: int = -1
    position: int | None = None
    # Whether the task that it is about was printing at that position.
    within: bool = False


class Survey(ControlRequest):
    question: Question
    # Ask this node alone.
    node: str = ""


class Findings(Answer):
    # Encoded, by node id. None stands for a node that did not respond.
    by_node: dict[str, bytes | None]


class Inquiry(Message):
    number: int
    question: Question


class Response(Message):
    number: int
    finding: bytes


class Machine(msgspec.Struct):
    cpus: int
    # For how long they have been busy, all together.
    cpu_seconds: float
    memory_used: int
    memory_total: int
    store_used: int
    store_total: int
    spilled: int
    workers: int


class Process(msgspec.Struct, array_like=True):
    number: int
    pid: int
    job: int
    is_driver: bool
    actor: int
    # Of the task that it runs, and what that holds.
    ticket: int
    amounts: Amounts
    lending: bool
    memory: int
    # Its own answer, if it was asked and gave one.
    finding: bytes | None = None


class HeldRef(msgspec.Struct, array_like=True):
    id: int
    # None until it is ready.
    size: int | None
    # The objects here whose values contain it, and the unfinished calls that take it.
    within: list[int]
    argument_of: list[int]
    # The variables that lead to it, if it is the object that was asked about.
    variables: list[str]


class Holdings(msgspec.Struct, array_like=True):
    """The processes of a node with their references, and what else holds objects there."""

    processes: list[Process]
    # An object, and the kind and id of its holder.
    others: list[tuple[int, str, int]]
    # Of the shared objects whose values are there.
    sizes: dict[int, int]


class Stop(msgspec.Struct):
    """A thread at a breakpoint."""

    thread: int
    place: str
    # What its debugger has printed since it was last asked.
    output: str
    at_prompt: bool


class LogPart(msgspec.Struct):
    text: str
    position: int
    within: bool


class Series(msgspec.Struct, array_like=True):
    name: str
    kind: Literal["counter", "gauge", "histogram"]
    description: str
    tags: dict[str, str]
    # For a histogram, the sum.
    value: float
    boundaries: list[float] = []
    # For each bucket by itself. The last has no upper boundary.
    counts: list[int] = []


class Measured(Message):
    """What a process's metrics have gained since it last said, and the values of its gauges."""

    series: list[Series]


# ---- Draining


class Drain(ControlRequest):
    node: str


class Drained(Answer):
    # Why the node goes on; empty if it has stopped.
    problem: str


class Vacate(Message):
    """If idle, take no more work, and copy to `refuge` the blocks that others refer to."""

    refuge: int


class Vacated(Message):
    problem: str


class Shelter(Message):
    """From a node that is leaving: copy its blocks, and say if its small values have room too."""

    attempt: int
    sizes: dict[int, int]
    small_bytes: int


class Sheltered(Message):
    attempt: int
    problem: str
