"""Adam and gradient clipping, on all of a module's parameters as one vector.

With a small network, the number of calls into PyTorch decides how long a step takes. The classes
of `torch.optim` also import PyTorch's compiler, which takes longer than learning a small task.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam


class Adam:
    def __init__(self, module: nn.Module) -> None:
        self._parameters = [p for p in module.parameters() if p.requires_grad]
        if len(dtypes := {p.dtype for p in self._parameters}) != 1:
            raise ValueError(
                f"{type(module).__name__} must have trainable parameters, all of one dtype; "
                f"it has {sorted(map(str, dtypes))}"
            )
        self._vector = _joined(self._parameters).detach()
        nn.utils.vector_to_parameters(self._vector, self._parameters)  # They are now its views.
        self._state = {
            "mean": torch.zeros_like(self._vector),
            "square": torch.zeros_like(self._vector),
            "steps": torch.zeros((), device=self._vector.device),
        }

    def gradient(self, loss: Tensor) -> Tensor:
        return _joined(torch.autograd.grad(loss, self._parameters, materialize_grads=True))

    def clip(self, gradient: Tensor, limit: float, by: str) -> None:
        if by == "value":
            gradient.clamp_(-limit, limit)
            return
        sizes = [p.numel() for p in self._parameters] if by == "norm" else [len(gradient)]
        for part in gradient.split_with_sizes(sizes):
            part *= (limit / (torch.linalg.vector_norm(part) + 1e-6)).clamp(max=1)

    def step(self, gradient: Tensor, lr: float) -> None:
        mean, square, steps = self._state.values()
        adam(
            *([self._vector], [gradient], [mean], [square], [], [steps]),
            fused=True,
            lr=lr,
            beta1=0.9,
            beta2=0.999,
            eps=1e-8,
            weight_decay=0,
            amsgrad=False,
            maximize=False,
        )

    def get_state(self) -> dict[str, Any]:
        return {name: tensor.numpy(force=True).copy() for name, tensor in self._state.items()}

    def set_state(self, state: dict[str, Any]) -> None:
        for name, tensor in self._state.items():
            tensor.copy_(torch.tensor(state[name]))


def _joined(tensors: Any) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])
