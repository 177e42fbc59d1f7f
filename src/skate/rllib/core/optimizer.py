"""Adam and gradient clipping.

The classes of `torch.optim` import PyTorch's compiler on first use, which takes longer than
learning a small task. Their fused kernel is called here without them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam


class Adam:
    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._state = [
            (p, torch.zeros_like(p), torch.zeros_like(p), torch.zeros((), device=p.device))
            for p in parameters
        ]

    def step(self, lr: float) -> None:
        """Apply the parameters' gradients, and clear them."""
        used = [(p, p.grad, *moments) for p, *moments in self._state if p.grad is not None]
        parameters, gradients, means, squares, steps = map(list, zip(*used, strict=True))
        with torch.no_grad():
            adam(
                *(parameters, gradients, means, squares, [], steps),
                fused=True,
                lr=lr,
                beta1=0.9,
                beta2=0.999,
                eps=1e-8,
                weight_decay=0,
                amsgrad=False,
                maximize=False,
            )
        for parameter in parameters:
            parameter.grad = None

    def get_state(self) -> list[list[Any]]:
        return [[t.numpy(force=True).copy() for t in moments] for _, *moments in self._state]

    def set_state(self, state: list[list[Any]]) -> None:
        for (_, *moments), arrays in zip(self._state, state, strict=True):
            for tensor, array in zip(moments, arrays, strict=True):
                tensor.copy_(torch.tensor(array))


def clip_gradients(parameters: Sequence[Tensor], limit: float, by: str) -> None:
    if by == "value":
        torch.nn.utils.clip_grad_value_(parameters, limit, foreach=True)
        return
    for group in [parameters] if by == "global_norm" else parameters:
        torch.nn.utils.clip_grad_norm_(group, limit, foreach=True)
