"""Messages between nodes. Each arrives once and in order, unless its sender or receiver dies.

Nodes also pass on clients' messages that concern a line or a process of another node.
"""

from skate.wire.messages import Message
from skate.wire.packets import Payload
from skate.wire.records import Job, Shape


class Link(Message):
    """Opens a connection, on which the messages that follow are numbered from `first`."""

    node: int
    to: int
    session: bytes
    first: int


class Sync(Message):
    """Sent back as an `echo` once all that came before it has been handled."""

    token: int
    echo: bool = False


# ---- Calls


class OpenTaskProxy(Message):
    line: int
    job: Job
    shape: Shape


class OpenActorProxy(Message):
    line: int
    job: Job
    actor: int
    group: str
    incarnation: int


class Calls(Message):
    line: int
    tickets: list[int]
    packets: list[bytes]
    # The objects given for each call that has any, by ticket.
    gifts: dict[int, list[int]]
    depth: int


class Replies(Message):
    line: int
    packets: list[bytes]
    # The tickets that these replies end.
    finished: list[int]
    gifts: list[int]


class Function(Message):
    key: int
    payload: Payload
    gifts: list[int]


# ---- Objects


class Given(Message):
    """To an object's home: count one more hold by this node."""

    node: int
    ids: list[int]


class GivenBack(Message):
    """To an object's home: the sender is done with it, and `giver` gave it this many times."""

    giver: int
    counts: dict[int, int]


class Audit(Message):
    """From a home: which of its objects does the receiver have from these dead nodes?"""

    number: int
    dead: list[int]


class Audited(Message):
    number: int
    # By giver, each id as many times as it was given.
    gifts: dict[int, list[int]]


class Entrust(Message):
    """From a home that is leaving: keep this value for whoever still refers to it."""

    id: int
    payload: Payload


class Missing(Message):
    """The answer to a fetch from a node that a search found, and that has since let go."""

    ids: list[int]


class Locate(Message):
    block: int


class Source(Message):
    """Where to copy a block from; node 0 if it has been freed."""

    block: int
    node: int
    size: int


class Copied(Message):
    block: int
    success: bool


class Evict(Message):
    block: int
