"""How a framework joins its workers into one group, before the loop starts."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from skate.train.worker_group import WorkerGroup


class Backend:
    """Its methods run beside `fit`, and reach the workers by `worker_group.execute`."""

    # Whether a worker sees the GPUs of all workers on its node, which NCCL needs to use NVLink.
    share_cuda_visible_devices = False
    # A module of skate's that every worker will need. A node imports it once, and then forks.
    preload = ""

    def on_start(self, worker_group: "WorkerGroup", backend_config: Any) -> None:
        pass

    def on_training_start(self, worker_group: "WorkerGroup", backend_config: Any) -> None:
        pass

    def on_shutdown(self, worker_group: "WorkerGroup", backend_config: Any) -> None:
        """Called only after every loop has returned. After a failure, the workers are killed."""

    def is_echo(self, error: Exception) -> bool:
        """Whether a worker's error only says that another worker has gone."""
        return False


@dataclass
class BackendConfig:
    @property
    def backend_cls(self) -> type[Backend]:
        return Backend

    @property
    def train_func_context(self) -> Callable[[], contextlib.AbstractContextManager[object]]:
        """What is entered around the loop, on its thread."""
        return contextlib.nullcontext
