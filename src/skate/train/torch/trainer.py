"""The trainer whose workers form a `torch.distributed` process group."""

from collections.abc import Callable
from typing import Any

from skate.train.data_parallel_trainer import DataParallelTrainer
from skate.train.torch.config import TorchConfig


class TorchTrainer(DataParallelTrainer):
    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any],
        *,
        torch_config: TorchConfig | None = None,
        **settings: Any,
    ) -> None:
        """The other settings are those of `DataParallelTrainer`."""
        backend_config = torch_config or TorchConfig()
        super().__init__(train_loop_per_worker, backend_config=backend_config, **settings)
