"""IMPALA: Espeholt et al., arXiv:1802.01561.

Runners never wait for a gradient step. They sample with the newest weights that they have, a
thread learns from a queue of their fragments, and V-trace corrects for how far behind they were.
"""

from collections import deque
from typing import Any, Literal

import numpy as np
from torch import Tensor

from skate.rllib.algorithms.algorithm import Algorithm
from skate.rllib.algorithms.algorithm_config import AlgorithmConfig, Schedule
from skate.rllib.algorithms.settings import Amount, Count, Positive, Size
from skate.rllib.batch import Array, Batch
from skate.rllib.core.distributions import Distribution
from skate.rllib.core.learner import Learner, Weights, explained_variance
from skate.rllib.core.learner_thread import LearnerThread
from skate.rllib.returns import vtrace


class IMPALAConfig(AlgorithmConfig):
    FIXED = AlgorithmConfig.FIXED | {
        "vtrace": True,
        "opt_type": "adam",
        "shuffle_batch_per_epoch": False,
    }

    num_learners: Count = 1
    rollout_fragment_length: Size | Literal["auto"] = 50
    min_time_s_per_iteration: Amount | None = 10
    lr: Schedule = 5e-4
    train_batch_size: Size = 500
    vf_loss_coeff: Amount = 0.5
    entropy_coeff: Schedule = 0.01
    grad_clip: Positive | None = 40.0
    vtrace_clip_rho_threshold: Positive = 1.0
    vtrace_clip_pg_rho_threshold: Positive = 1.0
    broadcast_interval: Size = 1
    learner_queue_size: Size = 3


class IMPALALearner(Learner):
    config: IMPALAConfig

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # The runners work at the same time, perhaps on these very cores.
        if not self.config.learner_resources():
            self.threads = max(1, self.threads - max(1, self.config.num_env_runners))
        self.batches_learned = 0
        self._fresh_weights: deque[Weights] = deque(maxlen=1)
        self._thread = LearnerThread(self.update, self.queue_size())

    def learn(self, batch: Batch) -> dict[str, Any]:
        config = self.config
        pieces = batch.split(config.minibatch_size) if config.minibatch_size else [batch]
        for piece in pieces * self.passes():
            results = self._step(piece)
        self.batches_learned += 1
        if self.batches_learned % config.broadcast_interval == 0:
            self._fresh_weights.append(self.get_weights())
        return results

    def _step(self, batch: Batch) -> dict[str, Any]:
        """The update of section 4.2."""
        obs = np.concatenate([batch.obs, batch.obs_after_cuts])
        dist_inputs, values = self.forward(self.tensor(obs))
        policy, estimates = self.policy(dist_inputs[: len(batch)]), values.numpy(force=True)

        policy_loss, targets = self.policy_loss(batch, policy, estimates)
        vf_loss = 0.5 * (values[: len(batch)] - self.tensor(targets)).square().mean()
        entropy = policy.entropy().mean()
        loss = policy_loss + self.config.vf_loss_coeff * vf_loss - self.entropy_coeff * entropy
        self.descend(loss)
        return {
            "total_loss": loss.item(),
            "policy_loss": policy_loss.item(),
            "vf_loss": vf_loss.item(),
            "entropy": entropy.item(),
            "vf_explained_var": explained_variance(targets, estimates[: len(batch)]),
        }

    def policy_loss(
        self, batch: Batch, policy: Distribution, values: Array
    ) -> tuple[Tensor, Array]:
        """The policy gradient's loss, and the targets for the values."""
        actions = self.tensor(batch.actions)
        logp = policy.logp(actions)
        behaviour_logp = self.policy(self.tensor(batch.dist_inputs)).logp(actions)
        targets, advantages = self.vtrace(batch, values, logp.detach() - behaviour_logp)
        return -(logp * advantages).mean(), targets

    def vtrace(self, batch: Batch, values: Array, log_ratios: Tensor) -> tuple[Array, Tensor]:
        config = self.config
        limits = config.vtrace_clip_rho_threshold, config.vtrace_clip_pg_rho_threshold
        ratios = log_ratios.exp().numpy(force=True)
        targets, advantages = vtrace(batch, values, ratios, config.gamma, *limits)
        return targets, self.tensor(advantages)

    def queue_size(self) -> int:
        return self.config.learner_queue_size

    def passes(self) -> int:
        return self.config.num_epochs

    def submit(self, batch: Batch) -> None:
        self._thread.submit(batch)

    def take_fresh_weights(self) -> Weights | None:
        return self._fresh_weights.pop() if self._fresh_weights else None

    def finish(self) -> None:
        self._thread.finish()
        self._fresh_weights.clear()

    def stop(self) -> None:
        self._thread.abandon()


class IMPALA(Algorithm):
    config_class: type[IMPALAConfig] = IMPALAConfig
    learner_class: type[IMPALALearner] = IMPALALearner

    def training_step(self) -> int:
        runners, learners = self.env_runner_group, self.learner_group
        fragments: list[Batch] = []
        while sum(map(len, fragments)) < self.config.total_train_batch_size:
            fragments.append(runners.next_sample())
            if weights := learners.ask("take_fresh_weights"):
                runners.broadcast(weights)
            runners.keep_sampling()
        batch = Batch.join(fragments)
        learners.share_out("submit", batch)
        return len(batch)


IMPALAConfig.algo_class = IMPALA
