"""For turning a module's outputs into actions."""

from typing import Any

import numpy as np
import torch

from skate.rllib.batch import Array


def convert_to_numpy(x: Any) -> Any:
    """A tensor, or dicts, lists and tuples of them, as arrays on the CPU."""
    if isinstance(x, dict):
        return {key: convert_to_numpy(value) for key, value in x.items()}
    if type(x) in (list, tuple):
        return type(x)(map(convert_to_numpy, x))
    return x.numpy(force=True) if isinstance(x, torch.Tensor) else x


def softmax(x: Array, axis: int = -1) -> Array:
    powers = np.exp(x - np.max(x, axis, keepdims=True))
    return np.asarray(powers / powers.sum(axis, keepdims=True))
