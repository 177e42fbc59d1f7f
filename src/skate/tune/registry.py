"""Trainables and environments by name.

A trainable travels with its experiment. An environment is looked up where it is to run, so it is
published to the workers of the job.
"""

import importlib
import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle

from skate.engine import kv, ray
from skate.tune.error import TuneError

_ALGORITHMS = ("APPO", "IMPALA", "PPO")
_NAMESPACE = b"tune-envs"

_trainables: dict[str, Any] = {}
_envs: dict[str, Callable[..., Any]] = {}


def register_trainable(name: str, trainable: Any, warn: bool = True) -> None:
    _check_callable(name, trainable)
    _trainables[name] = trainable


def get_trainable_cls(name: str) -> Any:
    if name in _trainables:
        return _trainables[name]
    if name in _ALGORITHMS:
        return getattr(importlib.import_module(f"skate.rllib.algorithms.{name.lower()}"), name)
    known = ", ".join(sorted({*_ALGORITHMS, *_trainables}))
    raise TuneError(f"No trainable is registered as {name!r}. There are: {known}")


def register_env(name: str, env_creator: Callable[..., Any]) -> None:
    """`env_creator` takes the `env_config`, and returns an environment."""
    _check_callable(name, env_creator)
    _envs[name] = env_creator
    if ray.is_initialized():
        _publish(name)


def find_env(name: str) -> Callable[..., Any] | None:
    if name in _envs or not ray.is_initialized():
        return _envs.get(name)
    pickled = kv._internal_kv_get(_key(name), namespace=_NAMESPACE)
    return pickle.loads(pickled) if pickled else None


def publish_envs() -> None:
    """Let workers find the environments that were registered before `init`."""
    for name in _envs:
        _publish(name)


def _publish(name: str) -> None:
    kv._internal_kv_put(_key(name), cloudpickle.dumps(_envs[name]), namespace=_NAMESPACE)


def _key(name: str) -> bytes:
    return f"{ray.get_runtime_context().get_job_id()}:{name}".encode()


def _check_callable(name: str, entry: object) -> None:
    if not callable(entry):
        raise TypeError(f"Cannot register {entry!r} as {name!r}: it is not a function or class")
