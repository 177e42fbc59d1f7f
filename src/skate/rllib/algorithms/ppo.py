"""Proximal Policy Optimization: Schulman et al., arXiv:1707.06347.

Sample with the current policy, estimate advantages, then take several epochs of minibatch steps
on an objective that gains nothing by moving far from that policy.
"""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from skate.rllib.algorithms.algorithm import Algorithm
from skate.rllib.algorithms.algorithm_config import AlgorithmConfig, Schedule
from skate.rllib.algorithms.settings import Amount, Positive, Size
from skate.rllib.batch import Array, Batch
from skate.rllib.core.columns import Columns
from skate.rllib.core.learner import Learner, explained_variance
from skate.rllib.returns import gae


class PPOConfig(AlgorithmConfig):
    MODEL_DEFAULTS: ClassVar[dict[str, Any]] = {"vf_share_layers": False}
    FIXED = AlgorithmConfig.FIXED | {"use_critic": True, "use_gae": True}

    lr: Schedule = 5e-5
    train_batch_size: Size = 4000
    minibatch_size: Size | None = 128
    num_epochs: Size = 30
    shuffle_batch_per_epoch: bool = True
    lambda_: Amount = 1.0  # Population based training may take it past 1, and finds out itself.
    clip_param: Positive = 0.3
    vf_clip_param: Positive = 10.0
    use_kl_loss: bool = True
    kl_coeff: Amount = 0.2
    kl_target: Positive = 0.01


class PPOLearner(Learner):
    config: PPOConfig

    def learn(self, batch: Batch) -> dict[str, Any]:
        config = self.config
        values = self._values(batch)
        targets, advantages = gae(batch, values, config.gamma, config.lambda_)
        advantages = (advantages - advantages.mean()) / max(1e-4, advantages.std())

        arrays = (batch.obs, batch.actions, batch.dist_inputs, advantages, targets)
        obs, actions, old_inputs, *estimates = map(self.tensor, arrays)
        columns = (obs, actions, old_inputs, self.policy(old_inputs).logp(actions), *estimates)
        for rows in self._minibatches(len(batch)):
            loss, terms = self._loss(*(column.index_select(0, rows) for column in columns))
            self.descend(loss)

        # Diagnostics are of the last minibatch, as in RLlib.
        with torch.no_grad():
            policy = self.policy(terms.pop("dist_inputs"))
            kl = self.policy(old_inputs[rows]).kl(policy).mean().item()
            clipped = (terms.pop("ratio") - 1).abs() > config.clip_param
            results = {name: term.mean() for name, term in terms.items()}
        if config.use_kl_loss:
            self.adapt_kl_coeff(kl, config.kl_target)
        return results | {
            "total_loss": loss.detach(),
            "entropy": policy.entropy().detach().mean(),
            "mean_kl_loss": kl,
            "curr_kl_coeff": self.kl_coeff,
            "clip_fraction": clipped.float().mean(),
            "vf_explained_var": explained_variance(targets, values[: len(batch)]),
        }

    def _loss(
        self,
        obs: Tensor,
        actions: Tensor,
        old_inputs: Tensor,
        old_logp: Tensor,
        advantages: Tensor,
        targets: Tensor,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Equation 9, with the KL penalty of equation 8."""
        config = self.config
        dist_inputs, values = self.forward(obs)
        policy = self.policy(dist_inputs)

        ratio = (policy.logp(actions) - old_logp).exp()
        clipped_ratio = ratio.clamp(1 - config.clip_param, 1 + config.clip_param)
        policy_loss = -torch.minimum(ratio * advantages, clipped_ratio * advantages)
        squared_error = (values - targets).square()
        vf_loss = squared_error.clamp(max=config.vf_clip_param)

        loss = policy_loss + config.vf_loss_coeff * vf_loss
        if self.entropy_coeff:
            loss = loss - self.entropy_coeff * policy.entropy()
        if config.use_kl_loss:
            loss = loss + self.kl_coeff * self.policy(old_inputs).kl(policy)
        return loss.mean(), {
            "policy_loss": policy_loss,
            "vf_loss": vf_loss,
            "vf_loss_unclipped": squared_error,
            "ratio": ratio,
            "dist_inputs": dist_inputs,
        }

    def _values(self, batch: Batch) -> Array:
        # In pieces, so that a large batch of images needs no more memory than a few minibatches.
        size = 4 * (self.config.minibatch_size or len(batch))
        with torch.no_grad():
            values = [
                self.module.compute_values({Columns.OBS: self.tensor(obs[start : start + size])})
                for obs in (batch.obs, batch.obs_after_cuts)
                for start in range(0, len(obs), size)
            ]
        return torch.cat(values).numpy(force=True)

    def _minibatches(self, steps: int) -> Sequence[Tensor]:
        """Row numbers. Each epoch's remainder is filled up from the next, so all are full."""
        config = self.config
        size = config.minibatch_size or steps
        order = self.random.permutation if config.shuffle_batch_per_epoch else np.arange
        rows = np.concatenate([order(steps) for _ in range(config.num_epochs)])
        return self.tensor(np.resize(rows, (math.ceil(len(rows) / size), size))).unbind()


class PPO(Algorithm):
    config_class = PPOConfig
    learner_class = PPOLearner

    def training_step(self) -> int:
        batch = self.env_runner_group.sample_together(self.config.total_train_batch_size)
        self.learner_group.share_out("update", batch)
        self.env_runner_group.broadcast(self.learner_group.ask("get_weights"))
        return len(batch)


PPOConfig.algo_class = PPO
