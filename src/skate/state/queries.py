"""Lists rows of any resource, with Ray's filters."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Final, NamedTuple

from skate.state import listings, tasks
from skate.state.reader import Reader
from skate.state.rows import ROWS, Row
from skate.wire.ids import UniqueID
from skate.wire.state_messages import CountTasks, TaskCounts

Filter = tuple[str, str, Any]

MOST_ROWS: Final = 1_000_000

_LISTINGS: dict[str, Callable[[Reader, list[str]], Iterable[Row]]] = {
    "actors": listings.actors,
    "nodes": listings.nodes,
    "jobs": listings.jobs,
    "placement_groups": listings.placement_groups,
    "objects": listings.objects,
    "workers": listings.workers,
    "runtime_envs": listings.runtime_envs,
}


class Selection(NamedTuple):
    rows: list[Any]
    # How many matched. Of filtered tasks, only one more than the limit is looked for.
    total: int
    # The nodes and processes that did not respond, and whose rows are missing.
    silent: Sequence[str] = ()


def select(
    reader: Reader, resource: str, filters: Sequence[Filter] = (), limit: int = 100
) -> Selection:
    check(resource, filters, limit)
    filters = with_whole_ids(reader, filters)
    if resource == "tasks":
        return _select_tasks(reader, filters, limit)
    silent: list[str] = []
    rows = matching(_LISTINGS[resource](reader, silent), filters)
    return Selection(rows[:limit], len(rows), silent)


def get(reader: Reader, resource: str, id: str) -> Any:
    """Return the row with an id, or None. For an object, return the rows of all its holders."""
    if resource == "objects":
        return list(listings.objects(reader, [], reader.number(UniqueID, id)))
    key = row_type(resource).__struct_fields__[0]
    if resource == "jobs":
        rows = listings.jobs(reader, [])
        return next((job for job in rows if id in (job.job_id, job.submission_id)), None)
    return next(iter(select(reader, resource, [(key, "=", id)], 1).rows), None)


def row_type(resource: str) -> type[Row]:
    if resource not in ROWS:
        raise ValueError(f"{resource!r} cannot be listed; use one of {', '.join(ROWS)}")
    return ROWS[resource]


def check(resource: str, filters: Sequence[Filter], limit: int) -> None:
    keys = row_type(resource).__struct_fields__
    if type(limit) is not int or not 0 <= limit <= MOST_ROWS:
        raise ValueError(f"limit is {limit!r}; use 0 to {MOST_ROWS:,}")
    for item in filters:
        if isinstance(item, str) or len(item) != 3 or item[1] not in ("=", "!="):
            raise ValueError(f"{item!r} is not a filter; use (key, '=' or '!=', value)")
        if str(item[0]).lower() not in keys:
            raise ValueError(f"{resource} have no key {item[0]!r}; use one of {', '.join(keys)}")


def with_whole_ids(reader: Reader, filters: Sequence[Filter]) -> list[Filter]:
    return [
        (
            key,
            how,
            listings.whole_node_id(reader, str(value)) if value and key == "node_id" else value,
        )
        for key, how, value in filters
    ]


def matching(rows: Iterable[Row], filters: Sequence[Filter]) -> list[Any]:
    """Compare as text, in any case, since a command line and a URL have nothing else."""
    tests = [(key.lower(), predicate == "=", _text(value)) for key, predicate, value in filters]
    return [
        row
        for row in rows
        if all((_text(getattr(row, key)) == value) == same for key, same, value in tests)
    ]


def searchable(filters: Sequence[Filter]) -> dict[str, str]:
    """Return those of some filters of tasks that control can apply."""
    return {
        key.lower(): str(value)
        for key, predicate, value in filters
        if predicate == "=" and value is not None and key.lower() in tasks.SEARCHABLE + tasks.NAMES
    }


def _select_tasks(reader: Reader, filters: Sequence[Filter], limit: int) -> Selection:
    equal, most = searchable(filters), limit + 1
    # What control cannot filter out may leave too few, so ask for more until there is no more.
    while True:
        found = tasks.search(reader, equal, most)
        rows = matching(found, filters) if filters else found
        if len(rows) > limit or len(found) < most:
            break
        most *= 16
    total = len(rows)
    if total > limit and not filters:
        counts = reader.ask(TaskCounts, CountTasks).counts
        total = max(sum(sum(by_state) for *_, by_state in counts), total)
    return Selection(rows[:limit], total)


def _text(value: object) -> str:
    return str(value).lower()
