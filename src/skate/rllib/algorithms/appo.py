"""APPO, published as IMPACT: Luo et al., arXiv:1912.00167.

IMPALA with PPO's clipped objective, which makes it safe to learn from a batch more than once.
The trust region is around a target network that follows the policy from a distance.
"""

import copy
from typing import Any, ClassVar

import torch
from torch import Tensor

from skate.rllib.algorithms.impala import IMPALA, IMPALAConfig, IMPALALearner
from skate.rllib.algorithms.settings import Amount, Fraction, Positive, Size
from skate.rllib.batch import Array, Batch
from skate.rllib.core.columns import Columns
from skate.rllib.core.distributions import Distribution
from skate.rllib.core.rl_module.rl_module import State


class APPOConfig(IMPALAConfig):
    MODEL_DEFAULTS: ClassVar[dict[str, Any]] = {"vf_share_layers": False}
    FIXED = IMPALAConfig.FIXED | {
        "use_gae": True,
        "lambda_": 1.0,
        "use_circular_buffer": True,
    }

    clip_param: Positive = 0.4
    target_worker_clipping: Positive = 2.0
    use_kl_loss: bool = False
    kl_coeff: Amount = 1.0
    kl_target: Positive = 0.01
    circular_buffer_num_batches: Size = 8
    circular_buffer_iterations_per_batch: Size = 2
    target_network_update_freq: Positive = 2
    tau: Fraction = 1.0

    def validate(self) -> None:
        super().validate()
        if self.learner_queue_size != IMPALAConfig.learner_queue_size:
            raise NotImplementedError(
                "APPO has no learner_queue_size; its queue holds circular_buffer_num_batches"
            )


class APPOLearner(IMPALALearner):
    config: APPOConfig

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._target = copy.deepcopy(self.module).eval().requires_grad_(False)
        self._batches_since_target = 0
        self._kl = 0.0

    def policy_loss(
        self, batch: Batch, policy: Distribution, values: Array
    ) -> tuple[Tensor, Array]:
        """The objective of section 3.1."""
        config = self.config
        actions = self.tensor(batch.actions)
        with torch.no_grad():
            outputs = self._target.forward_train({Columns.OBS: self.tensor(batch.obs)})
            target = self.policy(outputs[Columns.ACTION_DIST_INPUTS])
            behaviour_logp = self.policy(self.tensor(batch.dist_inputs)).logp(actions)
            log_ratios = target.logp(actions) - behaviour_logp
        targets, advantages = self.vtrace(batch, values, log_ratios)

        to_target = (-log_ratios).exp().clamp(max=config.target_worker_clipping)
        ratio = to_target * (policy.logp(actions) - behaviour_logp).exp()
        clipped_ratio = ratio.clamp(1 - config.clip_param, 1 + config.clip_param)
        loss = -torch.minimum(ratio * advantages, clipped_ratio * advantages).mean()
        if config.use_kl_loss:
            kl = target.kl(policy).mean()
            loss, self._kl = loss + self.kl_coeff * kl, kl.item()
        return loss, targets

    def learn(self, batch: Batch) -> dict[str, Any]:
        config = self.config
        results = super().learn(batch)
        # The paper's interval is a multiple of N * K gradient steps, and a batch makes K.
        self._batches_since_target += 1
        if self._batches_since_target >= config.target_network_update_freq * self.queue_size():
            self._move_target(config.tau)
        if not config.use_kl_loss:
            return results
        self.adapt_kl_coeff(self._kl, config.kl_target)
        return results | {"mean_kl_loss": self._kl, "curr_kl_coeff": self.kl_coeff}

    def queue_size(self) -> int:
        return self.config.circular_buffer_num_batches

    def passes(self) -> int:
        return self.config.num_epochs * self.config.circular_buffer_iterations_per_batch

    def set_weights(self, state: State) -> None:
        super().set_weights(state)
        self._move_target(1.0)

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {
            "target_weights": self._target.get_state(),
            "batches_since_target": self._batches_since_target,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self._target.set_state(state["target_weights"])
        self._batches_since_target = state["batches_since_target"]

    def _move_target(self, fraction: float) -> None:
        current = self.module.state_dict()
        for name, old in self._target.state_dict().items():
            new = current[name]
            old.copy_(old.lerp(new, fraction) if old.is_floating_point() else new)
        self._batches_since_target = 0


class APPO(IMPALA):
    config_class = APPOConfig
    learner_class = APPOLearner


APPOConfig.algo_class = APPO
