"""Small exchanges between the ranks of a run, with any backend. Every rank must call them."""

from typing import TypeVar, cast

from skate.train import session
from skate.train.messages import Barrier, Broadcast

T = TypeVar("T")


def barrier() -> None:
    session.require("collective.barrier").ask(Barrier())


def broadcast_from_rank_zero(data: T) -> T:
    """Return rank 0's `data`. That of the other ranks is ignored."""
    own = session.require("collective.broadcast_from_rank_zero")
    return cast(T, own.ask(Broadcast(data if own.context.get_world_rank() == 0 else None)))
