"""Finds virtual actors whose methods wait to write to each other, in whichever processes."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator

from skate.workflow.storage.store import Store, new_number


@contextlib.contextmanager
def waiting(store: Store, holder: str, target: str) -> Iterator[None]:
    """Let every manager see that a method of `holder` waits for its write to `target`."""
    number = new_number()
    store.database.change(
        "INSERT INTO waits VALUES (?, ?, ?, ?)", number, store.owner, holder, target
    )
    try:
        yield
    finally:
        store.database.change("DELETE FROM waits WHERE number = ?", number)


def waits_for(store: Store, start: str, end: str) -> bool:
    """Whether one actor is the other, or waits for it through any number of others."""
    database, targets = store.database, defaultdict(list)
    for owner, holder, target in database.rows("SELECT owner, holder, target FROM waits"):
        if owner == store.owner or database.is_locked(owner):
            targets[holder].append(target)
        else:
            database.change("DELETE FROM waits WHERE owner = ?", owner)
    reached = [start]
    for actor_id in reached:
        reached += targets.pop(actor_id, ())
    return end in reached
