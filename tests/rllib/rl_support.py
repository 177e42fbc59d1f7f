"""Small environments whose every step is known, and configs that train on them in a moment."""

import os
from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete
from support import wait_until

from skate.rllib.algorithms import APPOConfig, IMPALAConfig, PPOConfig

CONFIGS = {"PPO": PPOConfig, "IMPALA": IMPALAConfig, "APPO": APPOConfig}
POLICY = "default_policy"


class Counter(gym.Env):
    """Shows [steps taken, episodes begun], in one reused buffer, and rewards each step with 1."""

    action_space = Discrete(2)

    def __init__(self, config):
        self.config = config
        self.observation_space = Box(0, np.inf, (config.get("width", 2),), np.float32)
        self.length = config.get("length", 3) + config.get("extra", 0) * config.vector_index
        self.obs = np.zeros(self.observation_space.shape, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs[:2] = 0, self.obs[1] + 1
        return self.obs, {}

    def step(self, action):
        if on_step := self.config.get("on_step"):
            on_step(self)
        self.obs[0] += 1
        over, ending = self.obs[0] >= self.length, self.config.get("ending", "terminated")
        reward = self.config.get("reward", 1.0)
        return self.obs, reward, over and ending != "truncated", over and ending != "terminated", {}

    def close(self):
        if journal := self.config.get("closed"):
            journal.write(os.getpid())


class Guess(gym.Env):
    """One step, which shows one of two signs and rewards the action that matches it."""

    SIGNS: ClassVar = {
        "discrete": (Discrete(2, start=5), [5, 6]),
        "scalar": (Box(-1, 1, (), np.float64), [np.array(-1.0), np.array(1.0)]),
        "matrix": (Box(0, 1, (2, 2), np.int8), [np.eye(2, dtype=np.int8), np.zeros((2, 2), "i1")]),
        "image": (
            Box(0, 255, (10, 10, 3), np.uint8),
            [np.zeros((10, 10, 3), np.uint8), np.full((10, 10, 3), 255, np.uint8)],
        ),
    }

    def __init__(self, config):
        self.observation_space, self.signs = self.SIGNS[config.get("sign", "discrete")]
        self.continuous = config.get("continuous")
        self.action_space = Box(10, 14, (1, 1)) if self.continuous else Discrete(2, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer = self.np_random.integers(2)
        return self.signs[self.answer], {}

    def step(self, action):
        assert self.action_space.contains(action), action
        guess = action.item() > 12 if self.continuous else action + 1
        return self.signs[0], float(guess == self.answer), True, False, {}


def small(name="PPO", env=Counter, env_config=None, **settings):
    """One iteration is one batch of 64 steps, sampled in this process."""
    config = (
        CONFIGS[name]()
        .environment(env, env_config=env_config)
        .env_runners(num_env_runners=0, num_envs_per_env_runner=2, rollout_fragment_length="auto")
        .training(train_batch_size=64, minibatch_size=None, num_epochs=1, lr=0.01)
        .rl_module(model_config={"fcnet_hiddens": [16]})
        .reporting(min_time_s_per_iteration=0)
        .debugging(seed=0)
    )
    return config.update_from_dict(settings)


def weights_of(algorithm):
    return np.concatenate([array.ravel() for array in algorithm.get_weights()[POLICY].values()])


def learner_results(result):
    return result["learners"][POLICY]


def train_until(algorithm, condition, what):
    return wait_until(lambda: condition(result := algorithm.train()) and result, what)
