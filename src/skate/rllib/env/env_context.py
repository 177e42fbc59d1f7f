"""What an environment is told when it is made."""

from typing import Any


class EnvContext(dict[str, Any]):
    """The `env_config`, and which copy this is. Runner 0 is in the algorithm's own process."""

    def __init__(
        self,
        env_config: dict[str, Any],
        worker_index: int = 0,
        vector_index: int = 0,
        num_workers: int = 0,
        recreated_worker: bool = False,
    ) -> None:
        super().__init__(env_config)
        self.worker_index = worker_index
        self.vector_index = vector_index
        self.num_workers = num_workers
        self.recreated_worker = recreated_worker
