"""The errors of Serve, under Ray's names."""

from skate.engine import ray


class RayServeException(Exception):
    """The base of Serve's errors."""


class BackPressureError(RayServeException):
    """The caller's queue for a deployment is full."""

    def __init__(
        self,
        num_queued_requests: int,
        max_queued_requests: int,
        status_code: int = 503,
        retry_after_s: float | None = None,
    ) -> None:
        super().__init__(num_queued_requests, max_queued_requests, status_code, retry_after_s)
        self.status_code = status_code
        self.retry_after_s = retry_after_s
        self.message = (
            f"Request dropped due to backpressure ({num_queued_requests=}, {max_queued_requests=})."
        )

    def __str__(self) -> str:
        return self.message


class RequestCancelledError(RayServeException, ray.exceptions.TaskCancelledError):
    def __init__(self, request_id: str | None = None) -> None:
        self.request_id = request_id

    def __str__(self) -> str:
        return f"Request {self.request_id} was cancelled."


class DeploymentUnavailableError(RayServeException):
    """The deployment has no replica, and none is on its way."""

    @property
    def message(self) -> str:
        return str(self.args[0])
