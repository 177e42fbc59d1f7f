"""The node's records of the processes that it serves."""

from collections import deque
from typing import TYPE_CHECKING, NamedTuple, Protocol

from skate.wire.connection import Connection
from skate.wire.framing import FrameDecoder
from skate.wire.loop import Loop
from skate.wire.messages import Cause, Message, SettingUp
from skate.wire.records import Env, Job

if TYPE_CHECKING:
    from skate.node.output import OutputPipe
    from skate.node.templates import Template


class WorkerKind(NamedTuple):
    """A worker serves one job in one environment, which is fixed before it imports anything."""

    job: int
    env: Env
    threads: int


class LineOwner(Protocol):
    """A client, or the proxy of one on another node."""

    job: Job

    def tell(self, message: Message) -> None: ...


class Client:
    def __init__(self, loop: Loop, process: int, job: Job, events: Connection) -> None:
        self._loop = loop
        self.process = process
        # With those that it took on running out of ids.
        self.numbers = {process}
        self.job = job
        # To the thread that reads the client's sockets.
        self.events = events
        # What it has written to the inbox.
        self.decoder = FrameDecoder()
        self.fds: deque[int] = deque()
        self.lines: set[int] = set()
        self.pid = 0
        # The actor that it is.
        self.actor = 0
        # Control may have something of its, and must hear of its death.
        self.is_owner = False

    def tell(self, message: Message) -> None:
        self._loop.send(self.events, message)


class Worker(Client):
    def __init__(
        self,
        loop: Loop,
        process: int,
        job: Job,
        events: Connection,
        orders: Connection,
        kind: WorkerKind,
        template: "Template",
        slot: int,
    ) -> None:
        super().__init__(loop, process, job, events)
        # To its main thread.
        self.orders = orders
        self.kind = kind
        self.template = template
        self.slot = slot
        self.pipes: list[OutputPipe] = []
        # The GPUs of its first lease, and so of all its leases. None until then.
        self.devices: tuple[int, ...] | None = None
        self.idle_since = 0.0
        self.retiring = False
        self.exited = False
        # Why the node has killed it, and for the sake of which ticket if for one alone.
        self.fate: tuple[Cause, str] | None = None
        self.fated_ticket = 0
        self.setting_up: SettingUp | None = None
