"""Distributions over actions, one row for each observation.

Runners sample with NumPy, from noise drawn for a whole fragment at once: on a few rows, one call
into PyTorch costs as much as a step of a simple environment.
"""

import math
from abc import ABC, abstractmethod
from typing import Any, Self

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from skate.rllib.batch import Array

_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


class Distribution(ABC):
    def __init__(self, inputs: Tensor) -> None:
        self.inputs = inputs

    @classmethod
    def from_logits(cls, logits: Tensor) -> Self:
        return cls(logits)

    @staticmethod
    @abstractmethod
    def input_size(space: Any) -> int:
        """How many numbers a module gives for one observation."""

    @staticmethod
    @abstractmethod
    def noise(random: np.random.Generator, rows: tuple[int, ...], input_size: int) -> Array:
        """Noise for `draw`. With zeros in its place, that gives the likeliest action."""

    @staticmethod
    @abstractmethod
    def draw(inputs: Array, noise: Array) -> Array: ...

    @abstractmethod
    def sample(self) -> Tensor: ...

    @abstractmethod
    def mode(self) -> Tensor: ...

    @abstractmethod
    def logp(self, actions: Tensor) -> Tensor: ...

    @abstractmethod
    def entropy(self) -> Tensor: ...

    @abstractmethod
    def kl(self, other: Self) -> Tensor: ...

    def to_deterministic(self) -> "Deterministic":
        return Deterministic(self.mode())


class Deterministic:
    def __init__(self, actions: Tensor) -> None:
        self._actions = actions

    def sample(self) -> Tensor:
        return self._actions


class Categorical(Distribution):
    def __init__(self, inputs: Tensor) -> None:
        super().__init__(inputs)
        self._log_probs = inputs.log_softmax(-1)

    @staticmethod
    def input_size(space: Any) -> int:
        return int(space.n)

    @staticmethod
    def noise(random: np.random.Generator, rows: tuple[int, ...], input_size: int) -> Array:
        return random.gumbel(size=(*rows, input_size)).astype(np.float32)

    @staticmethod
    def draw(inputs: Array, noise: Array) -> Array:
        return np.asarray((inputs + noise).argmax(-1))

    def sample(self) -> Tensor:
        return torch.distributions.Categorical(logits=self.inputs).sample()  # type: ignore[no-untyped-call, no-any-return]

    def mode(self) -> Tensor:
        return self.inputs.argmax(-1)

    def logp(self, actions: Tensor) -> Tensor:
        return self._log_probs.gather(-1, actions.unsqueeze(-1)).squeeze(-1)

    def entropy(self) -> Tensor:
        return -(self._log_probs.exp() * self._finite_log_probs()).sum(-1)

    def kl(self, other: Self) -> Tensor:
        log_ratios = self._finite_log_probs() - other._finite_log_probs()
        return (self._log_probs.exp() * log_ratios).sum(-1)

    def _finite_log_probs(self) -> Tensor:
        # A masked action has a logit of minus infinity, and zero times that is NaN.
        return self._log_probs.clamp(min=-1e30)


class DiagonalGaussian(Distribution):
    """Its inputs are the means, followed by the logarithms of the standard deviations."""

    def __init__(self, inputs: Tensor) -> None:
        super().__init__(inputs)
        self._mean, self._log_std = inputs.chunk(2, -1)

    @staticmethod
    def input_size(space: Any) -> int:
        return 2 * math.prod(space.shape)

    @staticmethod
    def noise(random: np.random.Generator, rows: tuple[int, ...], input_size: int) -> Array:
        return random.standard_normal((*rows, input_size // 2), np.float32)

    @staticmethod
    def draw(inputs: Array, noise: Array) -> Array:
        size = noise.shape[-1]
        return np.asarray(inputs[:, :size] + np.exp(inputs[:, size:]) * noise)

    def sample(self) -> Tensor:
        return torch.normal(self._mean, self._log_std.exp())

    def mode(self) -> Tensor:
        return self._mean

    def logp(self, actions: Tensor) -> Tensor:
        deviations = (actions - self._mean) / self._log_std.exp()
        return -(0.5 * deviations.square() + self._log_std + _HALF_LOG_TWO_PI).sum(-1)

    def entropy(self) -> Tensor:
        return (self._log_std + (0.5 + _HALF_LOG_TWO_PI)).sum(-1)

    def kl(self, other: Self) -> Tensor:
        log_ratio = self._log_std - other._log_std
        shift = (self._mean - other._mean) / other._log_std.exp()
        return (0.5 * ((2 * log_ratio).expm1() + shift.square()) - log_ratio).sum(-1)


def distribution_for(space: gym.Space[Any]) -> type[Distribution]:
    return Categorical if isinstance(space, gym.spaces.Discrete) else DiagonalGaussian
