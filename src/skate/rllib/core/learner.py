"""What every algorithm's learner has: a module on a device, an optimizer, and their state."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from skate.rllib.batch import Array, Batch
from skate.rllib.core.columns import Columns
from skate.rllib.core.distributions import Distribution
from skate.rllib.core.optimizer import Adam
from skate.rllib.core.rl_module.building import build_module, threads_for
from skate.rllib.core.rl_module.rl_module import State
from skate.rllib.utils import metrics as keys
from skate.rllib.utils.framework import torch_threads

if TYPE_CHECKING:
    from skate.rllib.algorithms.algorithm_config import AlgorithmConfig, Schedule
    from skate.rllib.env.environments import Spaces

Average = Callable[[Array], Array]
"""Waits for every learner to give an array, and returns their mean."""


class Weights(NamedTuple):
    version: int
    """The number of gradient steps behind them."""
    state: State


class Learner(ABC):
    def __init__(
        self, config: "AlgorithmConfig", spaces: "Spaces", rank: int, average: Average | None
    ) -> None:
        self.config = config
        self.device = _choose_device(config)
        if config.seed is not None:
            torch.manual_seed(config.seed + rank)
        self.random = np.random.default_rng(np.random.SeedSequence(config.seed, spawn_key=(rank,)))
        self.module: Any = build_module(config, spaces).to(self.device).train()
        self.threads = threads_for(self.module)
        self.gradient_steps = 0
        self.steps_trained = 0
        self.kl_coeff: float = getattr(config, "kl_coeff", 0.0)
        self._optimizer = Adam(self.module)
        self._average = average
        self._results: dict[str, Any] = {}
        self._follow_schedules()

    @abstractmethod
    def learn(self, batch: Batch) -> dict[str, Any]:
        """Take gradient steps, and return figures about them."""

    def update(self, batch: Batch) -> None:
        if not (np.isfinite(batch.rewards).all() and batch.dist_inputs.max() < math.inf):
            raise FloatingPointError(
                "a reward or the policy's output is not finite: "
                "look for NaN or infinity in the environment's rewards and observations"
            )
        lag = self.gradient_steps - float(batch.versions.mean())
        self._follow_schedules()
        with torch_threads(self.threads):
            results = self.learn(batch)
        self.steps_trained += len(batch) * (self.config.num_learners or 1)
        self._results = results | {keys.DIFF_NUM_GRAD_UPDATES_VS_SAMPLER_POLICY: lag}

    def tensor(self, array: Array) -> Tensor:
        """A copy: the array may be in shared memory, and a module may change its input."""
        return torch.asarray(array, device=self.device, copy=True)

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """The inputs of the action distribution, and the values."""
        batch = {Columns.OBS: obs}
        outputs = self.module.forward_train(batch)
        values = self.module.compute_values(batch, embeddings=outputs.get(Columns.EMBEDDINGS))
        return outputs[Columns.ACTION_DIST_INPUTS], values

    def policy(self, dist_inputs: Tensor) -> Distribution:
        return self.module.action_dist_cls(dist_inputs)  # type: ignore[no-any-return]

    def descend(self, loss: Tensor) -> None:
        """Take one gradient step, together with the other learners if there are any."""
        if not math.isfinite(loss.item()):
            raise FloatingPointError(
                f"the loss is {loss.item()}, so the weights are left as they were; "
                "check the scale of observations and rewards, or lower lr"
            )
        gradient = self._optimizer.gradient(loss)
        if self._average:
            gradient = self.tensor(self._average(gradient.numpy(force=True)))
        if self.config.grad_clip is not None:
            self._optimizer.clip(gradient, self.config.grad_clip, self.config.grad_clip_by)
        self._optimizer.step(gradient, self.lr)
        self.gradient_steps += 1

    def adapt_kl_coeff(self, kl: float, target: float) -> None:
        if self._average:
            kl = float(self._average(np.array(kl)))
        if kl > 2 * target:
            self.kl_coeff *= 1.5
        elif kl < target / 2:
            self.kl_coeff *= 0.5

    def get_results(self) -> dict[str, float]:
        """Figures about the latest update."""
        return {name: float(value) for name, value in self._results.items()} | {
            "default_optimizer_learning_rate": self.lr,
            "curr_entropy_coeff": self.entropy_coeff,
            keys.NUM_GRAD_UPDATES_LIFETIME: self.gradient_steps,
            keys.NUM_ENV_STEPS_TRAINED_LIFETIME: self.steps_trained,
        }

    def get_weights(self) -> Weights:
        return Weights(self.gradient_steps, self.module.get_state())

    def set_weights(self, state: State) -> None:
        self.module.set_state(state)

    def get_state(self) -> dict[str, Any]:
        return {
            "weights": self.module.get_state(),
            "optimizer": self._optimizer.get_state(),
            "gradient_steps": self.gradient_steps,
            "steps_trained": self.steps_trained,
            "kl_coeff": self.kl_coeff,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self.set_weights(state["weights"])
        self._optimizer.set_state(state["optimizer"])
        self.gradient_steps = state["gradient_steps"]
        self.steps_trained = state["steps_trained"]
        self.kl_coeff = state["kl_coeff"]

    def finish(self) -> None:  # noqa: B027
        """Wait for any learning that goes on in the background."""

    def stop(self) -> None:  # noqa: B027
        """Give up any learning that goes on in the background."""

    def _follow_schedules(self) -> None:
        self.lr = _value_at(self.config.lr, self.steps_trained)
        self.entropy_coeff = _value_at(self.config.entropy_coeff, self.steps_trained)


def explained_variance(targets: Array, values: Array) -> float:
    """1 for a perfect critic, 0 for one no better than a constant, and at least -1."""
    return max(-1.0, float(1 - np.var(targets - values) / (np.var(targets) + 1e-8)))


def _value_at(schedule: "Schedule", steps: int) -> float:
    if isinstance(schedule, int | float):
        return schedule
    when, values = np.transpose(schedule)
    return float(np.interp(steps, when, values))


def _choose_device(config: "AlgorithmConfig") -> torch.device:
    if not config.num_gpus_per_learner:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise RuntimeError(
            f"num_gpus_per_learner is {config.num_gpus_per_learner}, but PyTorch finds no GPU here"
        )
    # An actor sees only the GPU that it was given.
    return torch.device("cuda", 0 if config.num_learners else config.local_gpu_idx)
