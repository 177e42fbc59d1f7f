"""Runtime environments as users write them."""

import json
from collections.abc import Mapping
from typing import Any

# Going on without these would run the user's code in another environment than the one asked for.
_UNSUPPORTED = (
    *("working_dir", "py_modules", "pip", "uv", "py_executable", "worker_process_setup_hook"),
    *("conda", "container", "image_uri", "java_jars", "nsight", "rocprof_sys"),
)


class RuntimeEnv(dict[str, Any]):
    """The environment in which a job, task or actor runs."""

    def __init__(self, **fields: Any) -> None:
        super().__init__({key: value for key, value in fields.items() if value is not None})
        env_vars_of(self)

    def env_vars(self) -> dict[str, str]:
        return dict(self.get("env_vars", {}))

    def to_dict(self) -> dict[str, Any]:
        return dict(self)

    def serialize(self) -> str:
        return json.dumps(self, sort_keys=True)

    @classmethod
    def deserialize(cls, text: str) -> "RuntimeEnv":
        return cls(**json.loads(text))


def env_vars_of(runtime_env: Mapping[str, Any] | None) -> dict[str, str]:
    """Check a runtime environment, and return its variables."""
    if runtime_env is None:
        return {}
    if not isinstance(runtime_env, Mapping):
        raise TypeError(f"runtime_env must be a dict, not {type(runtime_env).__name__}")
    for key in _UNSUPPORTED:
        if runtime_env.get(key):
            raise NotImplementedError(f"skate does not support {key!r} in runtime_env")
    env_vars = runtime_env.get("env_vars") or {}
    if not isinstance(env_vars, Mapping):
        raise TypeError(f"env_vars must be a dict, not {type(env_vars).__name__}")
    for name, value in env_vars.items():
        if not isinstance(name, str) or not isinstance(value, str):
            raise TypeError(f"env_vars must map strings to strings, not {name!r} to {value!r}")
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(f"env_vars cannot set {name!r} to {value!r}")
    return dict(env_vars)
