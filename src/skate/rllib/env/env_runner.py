"""Acting in several copies of an environment at once, with one pass of the module for each step.

The copies are stepped here and not by Gymnasium's vector environments, whose autoreset spends a
step that is no transition. A copy is reset as soon as its episode ends, so every row is real.
"""

import functools
import random
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch

from skate.rllib.batch import Array, Batch
from skate.rllib.callbacks.callbacks import EPISODE_EVENTS
from skate.rllib.core.columns import Columns
from skate.rllib.core.learner import Weights
from skate.rllib.core.rl_module.building import build_module, threads_for
from skate.rllib.env.env_context import EnvContext
from skate.rllib.env.environments import Creator, Spaces, action_translator, make_env, try_out
from skate.rllib.env.players import Player, WatchedPlayer
from skate.rllib.utils import metrics as keys
from skate.rllib.utils.framework import torch_threads
from skate.rllib.utils.metrics.metrics_logger import Entry, MetricsLogger

if TYPE_CHECKING:
    from skate.rllib.algorithms.algorithm_config import AlgorithmConfig


class Fragment(NamedTuple):
    batch: Batch | None
    metrics: list[Entry]


class EnvRunner:
    """Given `spaces`, it makes no environment until one is needed."""

    def __init__(
        self,
        config: "AlgorithmConfig",
        creator: Creator,
        worker_index: int,
        restarts: int = 0,
        spaces: Spaces | None = None,
    ) -> None:
        if restarts:
            time.sleep(config.delay_between_env_runner_restarts_s)
        self.config = config
        self.worker_index = worker_index
        self.metrics = MetricsLogger()
        self._creator = creator
        self._restarts = restarts
        self._hooks = config.make_hooks()
        self._version = 0
        identity = (worker_index, restarts, int(config.in_evaluation))
        self._random = np.random.default_rng(
            np.random.SeedSequence(config.seed, spawn_key=identity)
        )
        # Evaluating must not set back the random streams of the process that trains.
        if config.seed is not None and (worker_index or not config.in_evaluation):
            for seed in (random.seed, np.random.seed, torch.manual_seed):
                seed(self._new_seed())
        self.spaces = spaces or Spaces(
            self.env.single_observation_space, self.env.single_action_space
        )
        with torch.random.fork_rng(devices=[], enabled=config.in_evaluation):
            self.module = build_module(config, self.spaces).eval()
        self._threads = threads_for(self.module)
        self._distribution = self.module.action_dist_cls
        self._input_size = self._distribution.input_size(self.spaces.action)
        self._for_envs = action_translator(
            self.spaces.action, config.normalize_actions, config.clip_actions
        )
        self._players: list[Player] = []
        space: Any = self.spaces.observation
        dtype = np.float32 if space.dtype.kind == "f" else space.dtype
        self._obs = np.zeros((config.num_envs_per_env_runner, *space.shape), dtype)

    @functools.cached_property
    def env(self) -> gym.vector.SyncVectorEnv:
        """The copies, held as programs expect them: `.envs`, `.call()`, `.set_attr()`."""
        config = self.config
        contexts = [
            EnvContext(
                config.env_config, self.worker_index, i, config.num_env_runners, self._restarts > 0
            )
            for i in range(config.num_envs_per_env_runner)
        ]
        make = functools.partial(make_env, self._creator, connector=config.env_to_module_connector)
        env = gym.vector.SyncVectorEnv([functools.partial(make, context) for context in contexts])
        if not config.disable_env_checking:
            try_out(env.envs[0], self._new_seed())
        self._notify("on_environment_created", env=env, env_context=contexts[0])
        return env

    def make_env(self) -> None:
        """Close the environments. Their successors get the `env_config` as it is then."""
        self.stop()
        vars(self).pop("env", None)
        self._players = []

    def get_spaces(self) -> Spaces:
        return self.spaces

    def apply(self, weights: Weights | None, function: Callable[["EnvRunner"], Any]) -> Any:
        self.load(weights)
        return function(self)

    def load(self, weights: Weights | None) -> None:
        if weights is not None:
            self.module.set_state(weights.state)
            self._version = weights.version

    def sample(self, weights: Weights | None, length: int) -> Fragment:
        """Take `length` steps in each copy, going on from where the last call stopped."""
        self.load(weights)
        with torch_threads(self._threads), torch.no_grad():
            if not self._players:
                self._start()
            batch = self._roll_out(length)
        self._count(len(batch))
        return Fragment(batch, self.metrics.take())

    def evaluate(self, weights: Weights | None, amount: int) -> Fragment:
        """Play `amount` episodes or steps, from fresh starts.

        Each copy has its own share. Taking the first episodes to end would favour short ones.
        """
        self.load(weights)
        config = self.config
        by_steps = config.evaluation_duration_unit == "timesteps"
        left = dict(enumerate(filter(None, shares(amount, len(self._obs)))))
        steps, explore = 0, config.explore
        with torch_threads(self._threads), torch.no_grad():
            self._start()
            progressed = time.monotonic()
            while left and time.monotonic() - progressed < config.evaluation_sample_timeout_s:
                actions = self._for_envs(
                    self._act(self._obs, self._noise(1, explore)[0], explore)[1]
                )
                steps += len(left)
                for i in list(left):
                    self._obs[i], _, terminated, truncated, _ = self._players[i].step(actions[i])
                    if by_steps or terminated or truncated:
                        left[i] -= 1
                        progressed = time.monotonic()
                    if not left[i]:
                        del left[i]
                    elif terminated or truncated:
                        self._obs[i] = self._players[i].reset()[0]
        self._count(steps)
        self.metrics.log_value("num_timeouts", int(bool(left)), reduce="sum")
        return Fragment(None, self.metrics.take())

    def compute_action(self, obs: Any, explore: bool) -> Any:
        rows = np.array([obs], self._obs.dtype)
        if rows.shape[1:] != self._obs.shape[1:]:
            raise ValueError(
                f"the observation has shape {rows.shape[1:]}, "
                f"but the module takes {self.spaces.observation}"
            )
        with torch.no_grad():
            _, actions = self._act(rows, self._noise(1, explore)[0, :1], explore)
        return self._for_envs(actions)[0]

    def stop(self) -> None:
        if "env" in vars(self):
            self.env.close()

    def _roll_out(self, length: int) -> Batch:
        current, players, explore = self._obs, self._players, self.config.explore
        obs = np.empty((len(current), length, *current.shape[1:]), current.dtype)
        terminated = np.zeros((len(current), length), bool)
        dist_inputs, actions, rewards = [], [], []
        after_cuts: dict[int, Array] = {}
        for t, noise in enumerate(self._noise(length, explore)):
            obs[:, t] = current
            inputs, chosen = self._act(current, noise, explore)
            dist_inputs.append(inputs.copy())
            actions.append(chosen)
            for i, action in enumerate(self._for_envs(chosen)):
                current[i], reward, ended, truncated, _ = players[i].step(action)
                rewards.append(float(reward))
                if ended:
                    terminated[i, t] = True
                elif truncated or t == length - 1:
                    after_cuts[i * length + t] = current[i].copy()
                if ended or truncated:
                    current[i] = players[i].reset()[0]

        cuts = sorted(after_cuts)
        cut = np.zeros(terminated.size, bool)
        cut[cuts] = True
        return Batch(
            obs=obs.reshape(-1, *current.shape[1:]),
            actions=_by_copy(np.array(actions)),
            dist_inputs=_by_copy(np.array(dist_inputs)),
            versions=np.full(terminated.size, self._version),
            rewards=self._clip(_by_copy(np.array(rewards, np.float32).reshape(length, -1))),
            terminated=terminated.ravel(),
            cut=cut,
            obs_after_cuts=np.array([after_cuts[row] for row in cuts], current.dtype).reshape(
                -1, *current.shape[1:]
            ),
        )

    def _act(self, obs: Array, noise: Array, explore: bool) -> tuple[Array, Array]:
        module = self.module
        forward = module._forward_exploration if explore else module._forward_inference
        outputs = forward({Columns.OBS: torch.from_numpy(obs)})
        inputs = outputs[Columns.ACTION_DIST_INPUTS].numpy()
        return inputs, self._distribution.draw(inputs, noise)

    def _noise(self, length: int, explore: bool) -> Array:
        noise = self._distribution.noise(self._random, (length, len(self._obs)), self._input_size)
        return noise if explore else np.zeros_like(noise)

    def _clip(self, rewards: Array) -> Array:
        limit = self.config.clip_rewards
        if limit is True:
            return np.asarray(np.sign(rewards))
        return rewards.clip(-limit, limit) if limit else rewards

    def _start(self) -> None:
        players = [self._make_player(index) for index in range(len(self._obs))]
        for index, player in enumerate(players):
            self._obs[index] = player.reset()[0]
        self._players = players

    def _make_player(self, index: int) -> Player:
        config = self.config
        window = None if config.in_evaluation else config.metrics_num_episodes_for_smoothing
        arguments = (self.env.envs[index], self._new_seed(), self.metrics, window)
        if not self._hooks.has_any(EPISODE_EVENTS):
            return Player(*arguments)
        about: dict[str, Any] = {"env": self.env, "env_index": index, "rl_module": self.module}
        return WatchedPlayer(*arguments, notify=functools.partial(self._notify, **about))

    def _notify(self, event: str, **arguments: Any) -> None:
        self._hooks.call(event, env_runner=self, metrics_logger=self.metrics, **arguments)

    def _count(self, steps: int) -> None:
        self.metrics.log_value(keys.NUM_ENV_STEPS_SAMPLED, steps, reduce="sum")
        self.metrics.log_value(keys.NUM_ENV_STEPS_SAMPLED_LIFETIME, steps, reduce="lifetime_sum")

    def _new_seed(self) -> int:
        return int(self._random.integers(2**31))


def shares(total: int, parts: int) -> list[int]:
    """Divide as evenly as whole numbers allow."""
    return [total // parts + (index < total % parts) for index in range(parts)]


def _by_copy(by_time: Array) -> Array:
    """From [step, copy, ...] to rows that keep each copy's steps together."""
    return by_time.swapaxes(0, 1).reshape(-1, *by_time.shape[2:])
