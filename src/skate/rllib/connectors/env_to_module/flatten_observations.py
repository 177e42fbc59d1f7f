"""RLlib needs this connector for every observation that is no `Box`, so programs name it."""

from typing import Any

import gymnasium as gym
import numpy as np


class FlattenObservations:
    """Makes each observation one vector of floats, in which a discrete part is one-hot."""

    def __init__(
        self,
        input_observation_space: Any = None,
        input_action_space: Any = None,
        *,
        multi_agent: bool = False,
    ) -> None:
        if multi_agent:
            raise NotImplementedError("skate.rllib does not support multi_agent")

    def wrap(self, env: gym.Env[Any, Any]) -> gym.Env[Any, Any]:
        space = _with_sorted_keys(env.observation_space)
        return gym.wrappers.TransformObservation(
            env,
            lambda obs: np.asarray(gym.spaces.flatten(space, obs), np.float32),
            gym.spaces.Box(-np.inf, np.inf, (gym.spaces.flatdim(space),)),
        )


def _with_sorted_keys(space: gym.Space[Any]) -> gym.Space[Any]:
    """RLlib's order, on which a custom module may rely."""
    if isinstance(space, gym.spaces.Dict):
        return gym.spaces.Dict([(key, _with_sorted_keys(space[key])) for key in sorted(space)])
    if isinstance(space, gym.spaces.Tuple):
        return gym.spaces.Tuple(map(_with_sorted_keys, space))
    return space
