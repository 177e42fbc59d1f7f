"""The default module's layers, where PyTorch's own are slow for small networks."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


class Stack(nn.Sequential):
    """Layers in order, without the per-layer cost of looking for hooks."""

    def forward(self, input: Tensor) -> Tensor:
        for layer in self:
            input = layer.forward(input)
        return input


class Tanh(nn.Module):
    """On a CPU, PyTorch's tanh can take longer than the matrix product before it.

    NumPy's is up to ten times quicker. Inference keeps PyTorch's, so that it can be exported.
    """

    def forward(self, input: Tensor) -> Tensor:
        if input.requires_grad and input.is_cpu and self.training:
            return _NumpyTanh.apply(input)  # type: ignore[no-untyped-call, no-any-return]
        return input.tanh()


class _NumpyTanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor) -> Tensor:
        output = torch.from_numpy(np.tanh(input.detach().numpy()))
        ctx.save_for_backward(output)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return torch.ops.aten.tanh_backward.default(gradient, *ctx.saved_tensors)


class FlattenImage(nn.Module):
    """With channels last, as they already are in memory, so that nothing is copied."""

    def forward(self, image: Tensor) -> Tensor:
        return image.permute(0, 2, 3, 1).flatten(1)
