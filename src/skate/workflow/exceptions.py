"""The errors of workflows and virtual actors."""

from typing import Any

from skate.exceptions import reduce_exception


class WorkflowError(Exception):
    """The base of them all."""

    # What a step raised. Unlike `__cause__`, it survives pickling.
    step_error: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_exception(self)


class WorkflowExecutionError(WorkflowError):
    """A step, or a virtual actor's method, failed on every try."""


class WorkflowCancellationError(WorkflowError):
    def __init__(self, workflow_id: str) -> None:
        super().__init__(f"The workflow {workflow_id!r} was cancelled")


class WorkflowNotFoundError(WorkflowError, ValueError):
    def __init__(self, workflow_id: str) -> None:
        super().__init__(f"The storage has no workflow {workflow_id!r}")


class VirtualActorNotFoundError(WorkflowError, ValueError):
    def __init__(self, actor_id: str) -> None:
        super().__init__(f"The storage has no virtual actor {actor_id!r}")


class WorkflowNotResumableError(WorkflowError):
    def __init__(self, workflow_id: str) -> None:
        super().__init__(
            f"The workflow {workflow_id!r} was cancelled, so it cannot be resumed; "
            "delete it, or use another id"
        )


class WorkflowStillActiveError(WorkflowError, RuntimeError):
    def __init__(self, operation: str, workflow_id: str) -> None:
        super().__init__(
            f"Cannot {operation} the workflow {workflow_id!r}: it is already running or pending"
        )


class WorkflowMismatchError(WorkflowError, ValueError):
    """An id is stored with another graph, or another class, than it was given now."""


class WorkflowStorageError(WorkflowError):
    """The storage is full, damaged, out of reach or of a newer format."""
