"""Making an environment, checking that it can be learned, and translating actions for it."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

from skate.rllib.batch import Array
from skate.rllib.connectors.env_to_module import FlattenObservations
from skate.rllib.env.env_context import EnvContext
from skate.tune import registry

Env = gym.Env[Any, Any]
Creator = Callable[[EnvContext], Any]

_HOW_TO_PORT = (
    "Subclass gymnasium.Env, with spaces from gymnasium.spaces, and define "
    "reset(*, seed=None, options=None) -> (obs, info) and "
    "step(action) -> (obs, reward, terminated, truncated, info)"
)


class Spaces(NamedTuple):
    observation: gym.Space[Any]
    action: gym.Space[Any]


def find_creator(env: Any) -> Creator:
    """Resolve `config.env`. Done once, in the algorithm's process, where names are registered."""
    if callable(env):
        return env  # type: ignore[no-any-return]
    if not isinstance(env, str):
        raise ValueError(
            f"the environment is {env!r}; give config.environment() a Gymnasium id, "
            "a name from tune.register_env, or a class"
        )
    if (creator := registry.find_env(env)) is not None:
        return creator
    # With its spec, a runner can also make what only this process has `gymnasium.register`ed.
    return functools.partial(_make_by_id, gym.registry.get(env, env))


def _make_by_id(spec: Any, context: EnvContext) -> Env:
    try:
        return gym.make(spec, disable_env_checker=True, **context)
    except gym.error.UnregisteredEnv as error:
        raise ValueError(f"{error} Nor is {spec!r} a name given to tune.register_env.") from None


def make_env(creator: Creator, context: EnvContext, connector: Callable[..., Any] | None) -> Env:
    env = creator(context)
    if isinstance(env, gym.vector.VectorEnv):
        raise TypeError(
            f"{env} is a vector environment; return a single one, and set num_envs_per_env_runner"
        )
    if not isinstance(env, gym.Env):
        raise TypeError(f"{type(env).__name__} is not a Gymnasium environment. {_HOW_TO_PORT}")
    if connector:
        env = _connect(env, connector)
    _check_spaces(Spaces(env.observation_space, env.action_space))
    return env


def _connect(env: Env, connector: Callable[..., Any]) -> Env:
    """RLlib calls it with (env, spaces, device), of which older ones take only the first."""
    pieces = connector(*(env, None, None)[: len(inspect.signature(connector).parameters)])
    for piece in pieces if isinstance(pieces, list | tuple) else [pieces]:
        if not isinstance(piece, FlattenObservations):
            raise NotImplementedError(
                f"env_to_module_connector gave {piece!r}, but skate.rllib supports only "
                "FlattenObservations; wrap the environment instead"
            )
        env = piece.wrap(env)
    return env


def _check_spaces(spaces: Spaces) -> None:
    if not isinstance(spaces.observation, Box | Discrete):
        raise NotImplementedError(
            f"skate.rllib supports Box and Discrete observations, not {spaces.observation}; "
            "use env_runners(env_to_module_connector=lambda env: FlattenObservations())"
        )
    action = spaces.action
    if not (isinstance(action, Discrete) or (isinstance(action, Box) and action.dtype.kind == "f")):
        raise NotImplementedError(
            f"skate.rllib supports Discrete actions and Box actions of floats, not {action}; "
            "map one of those onto it with gymnasium.wrappers.TransformAction"
        )


def try_out(env: Env, seed: int) -> None:
    """Take one step, so that an environment written for the old `gym` fails now, and clearly."""
    name = type(env.unwrapped).__name__
    try:
        inspect.signature(env.unwrapped.reset).bind(seed=seed)
    except TypeError:
        raise TypeError(f"{name}.reset takes no seed. {_HOW_TO_PORT}") from None
    start = env.reset(seed=seed)
    if not (isinstance(start, tuple) and len(start) == 2 and isinstance(start[1], dict)):
        raise TypeError(f"{name}.reset does not return (obs, info). {_HOW_TO_PORT}")
    env.action_space.seed(seed)
    step = env.step(env.action_space.sample())
    if len(step) != 5:
        raise TypeError(f"{name}.step returns {len(step)} values. {_HOW_TO_PORT}")
    for obs in (start[0], step[0]):
        if np.shape(obs) != env.observation_space.shape:
            raise ValueError(
                f"{name} gave an observation of shape {np.shape(obs)}, "
                f"but its observation_space is {env.observation_space}"
            )


def action_translator(space: Any, normalize: bool, clip: bool) -> Callable[[Array], Sequence[Any]]:
    """A function from a policy's rows of actions to what the environments' `step` takes."""
    if isinstance(space, Discrete):
        start = int(space.start)
        return lambda rows: (rows + start if start else rows).tolist()
    stretch = normalize and space.is_bounded()
    low, high = space.low, space.high
    middle, radius = (low / 2 + high / 2, high / 2 - low / 2) if stretch else (0, 1)

    def translate(rows: Array) -> Sequence[Any]:
        # Always a new array, since an environment may change the action that it is given.
        rows = middle + radius * rows.reshape(len(rows), *space.shape)
        if stretch or clip:
            rows = np.minimum(np.maximum(rows, low), high)
        return list(rows.astype(space.dtype, copy=False))

    return translate
