"""What `fit` raises."""

from typing import Any


class TrainingFailedError(RuntimeError):
    """The run has ended without finishing. The checkpoints that it committed are intact."""


class WorkerGroupError(TrainingFailedError):
    """Workers raised or died. `worker_failures` has the first cause by rank, and no echoes."""

    def __init__(self, error_message: str, worker_failures: dict[int, Exception]) -> None:
        super().__init__(f"Training failed due to worker errors:\n{error_message}")
        self._error_message = error_message
        self.worker_failures = worker_failures

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._error_message, self.worker_failures)


class ControllerError(TrainingFailedError):
    """Something failed outside the workers, such as a callback or the storage."""

    def __init__(self, controller_failure: Exception) -> None:
        super().__init__(f"Training failed due to controller error:\n{controller_failure}")
        self.controller_failure = controller_failure

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.controller_failure,)
