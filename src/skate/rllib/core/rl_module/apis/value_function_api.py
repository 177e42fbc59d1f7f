"""The critic's half of a module."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor


class ValueFunctionAPI(ABC):
    @abstractmethod
    def compute_values(self, batch: dict[str, Tensor], embeddings: Any = None) -> Tensor:
        """One value for each observation. `embeddings` is what `forward_train` gave, if it ran."""
