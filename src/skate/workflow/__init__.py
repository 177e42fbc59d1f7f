"""Durable workflows, whose recorded steps never run again, and virtual actors.

A caller turns its graph into plain records (`graph`) and hands them to its job's manager, an actor
that alone talks to the storage (`manager`). The manager starts each step as a task (`execution`,
`executor`), and commits its result before it starts what depends on it. It loads no user's code.
"""

from skate.workflow.api import (
    cancel,
    continuation,
    delete,
    get_metadata,
    get_output,
    get_output_async,
    get_status,
    init,
    list_all,
    resume,
    resume_all,
    resume_async,
    run,
    run_async,
)
from skate.workflow.common import WorkflowStatus
from skate.workflow.context import idempotency_key
from skate.workflow.event_listener import EventListener, sleep, wait_for_event
from skate.workflow.exceptions import (
    VirtualActorNotFoundError,
    WorkflowCancellationError,
    WorkflowError,
    WorkflowExecutionError,
    WorkflowMismatchError,
    WorkflowNotFoundError,
    WorkflowNotResumableError,
    WorkflowStillActiveError,
    WorkflowStorageError,
)
from skate.workflow.nodes import options
from skate.workflow.step_function import step
from skate.workflow.virtual_actors import delete_actor, get_actor, virtual_actor

PENDING = WorkflowStatus.PENDING
RUNNING = WorkflowStatus.RUNNING
SUCCESSFUL = WorkflowStatus.SUCCESSFUL
FAILED = WorkflowStatus.FAILED
CANCELED = WorkflowStatus.CANCELED
RESUMABLE = WorkflowStatus.RESUMABLE

__all__ = [
    "CANCELED",
    "FAILED",
    "PENDING",
    "RESUMABLE",
    "RUNNING",
    "SUCCESSFUL",
    "EventListener",
    "VirtualActorNotFoundError",
    "WorkflowCancellationError",
    "WorkflowError",
    "WorkflowExecutionError",
    "WorkflowMismatchError",
    "WorkflowNotFoundError",
    "WorkflowNotResumableError",
    "WorkflowStatus",
    "WorkflowStillActiveError",
    "WorkflowStorageError",
    "cancel",
    "continuation",
    "delete",
    "delete_actor",
    "get_actor",
    "get_metadata",
    "get_output",
    "get_output_async",
    "get_status",
    "idempotency_key",
    "init",
    "list_all",
    "options",
    "resume",
    "resume_all",
    "resume_async",
    "run",
    "run_async",
    "sleep",
    "step",
    "virtual_actor",
    "wait_for_event",
]
