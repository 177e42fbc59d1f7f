"""What the records of a workflow say about each of its steps, for people to read."""

import itertools
import json
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from skate.workflow.common import WorkflowStatus
from skate.workflow.records import (
    OUTPUT,
    Continued,
    Done,
    Failed,
    Forwarded,
    Progress,
    Sleeping,
    Task,
    Unsaved,
)
from skate.workflow.storage.store import Store, Workflow


class Entry(NamedTuple):
    task_id: str
    number: int
    task: Task
    dependencies: list[int]
    # The step that returned this one's graph, or `OUTPUT`.
    parent: int
    progress: Progress | None


class StepView(msgspec.Struct):
    task_id: str
    # WAITING, RUNNING, SLEEPING, CONTINUED, SUCCESSFUL or FAILED.
    state: str
    # The ids of the steps that it depends on, or else of the one that it continues.
    after: list[str]
    start_time: float | None
    end_time: float | None
    error: str | None


class WorkflowView(msgspec.Struct):
    workflow_id: str
    status: WorkflowStatus
    start_time: float
    end_time: float | None
    metadata: dict[str, Any]
    error: str | None
    step_count: int
    steps: list[StepView]


def entries(store: Store, workflow: Workflow) -> Iterator[Entry]:
    """Each step once. The second with a name gets `_1` added to it, the third `_2`, and so on."""
    uses: Counter[str] = Counter()
    taken: set[str] = set()
    shared: set[int] = set()
    for first, parent, graph in store.graphs(workflow):
        numbers = graph.numbers(first)
        recorded = store.progress_from(workflow, first, len(numbers))
        for number, step in zip(numbers, graph.steps, strict=True):
            if step.shared:
                if number in shared:
                    continue
                shared.add(number)
            task = graph.tasks[step.task]
            task_id = task.name
            while task_id in taken:
                uses[task.name] += 1
                task_id = f"{task.name}_{uses[task.name]}"
            taken.add(task_id)
            dependencies = [numbers[index] for index in dict.fromkeys(step.dependencies())]
            yield Entry(task_id, number, task, dependencies, parent, recorded(number))


def find_entry(store: Store, workflow: Workflow, task_id: str) -> Entry | None:
    return next((entry for entry in entries(store, workflow) if entry.task_id == task_id), None)


def no_such_step(workflow: Workflow, task_id: str) -> ValueError:
    return ValueError(f"The workflow {workflow.id!r} has no step with the task_id {task_id!r}")


def metadata(store: Store, workflow_id: str, task_id: str | None) -> dict[str, Any]:
    workflow = store.get(workflow_id)
    if task_id is None:
        return {
            "status": workflow.status.value,
            "user_metadata": json.loads(workflow.metadata),
            "stats": _stats(workflow.started, workflow.ended),
        }
    if not (entry := find_entry(store, workflow, task_id)):
        raise no_such_step(workflow, task_id)
    task = entry.task
    return {
        "task_id": task_id,
        "task_options": {
            "max_retries": task.max_retries,
            "retry_exceptions": task.retry_on is not None,
            "catch_exceptions": task.catch,
            "checkpoint": task.checkpoint,
        },
        "user_metadata": json.loads(task.metadata),
        "stats": _stats(*_times(entry.progress)),
    }


def _times(progress: Progress | None) -> tuple[float | None, float | None]:
    return getattr(progress, "started", None), getattr(progress, "ended", None)


def _stats(started: float | None, ended: float | None) -> dict[str, float]:
    times = {"start_time": started, "end_time": ended}
    return {name: moment for name, moment in times.items() if moment is not None}


def describe(store: Store, workflow_id: str, most_steps: int) -> WorkflowView:
    workflow = store.get(workflow_id)
    views: dict[int, StepView] = {}
    for entry in itertools.islice(entries(store, workflow), most_steps):
        progress = entry.progress
        before = [views[number] for number in entry.dependencies]
        state = _STATES.get(type(progress), "WAITING")
        # A start is not recorded, which would double the writes: what can run has been started.
        retried = isinstance(progress, Failed) and progress.ended < workflow.claimed
        if progress is None or retried:
            can_run = all(view.state == "SUCCESSFUL" for view in before)
            running = can_run and workflow.status is WorkflowStatus.RUNNING
            state = "RUNNING" if running else state
        if not before and entry.parent != OUTPUT:
            before = [views[entry.parent]]
        error = progress.message if isinstance(progress, Failed) else None
        after = [view.task_id for view in before]
        views[entry.number] = StepView(entry.task_id, state, after, *_times(progress), error)
    failure = store.failure(workflow)
    return WorkflowView(
        workflow.id,
        workflow.status,
        workflow.started,
        workflow.ended,
        json.loads(workflow.metadata),
        failure.message if failure else None,
        store.step_count(workflow),
        list(views.values()),
    )


_STATES: dict[type, str] = {
    Done: "SUCCESSFUL",
    Unsaved: "SUCCESSFUL",
    Forwarded: "SUCCESSFUL",
    Continued: "CONTINUED",
    Sleeping: "SLEEPING",
    Failed: "FAILED",
}
