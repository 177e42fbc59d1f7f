"""Settings of a job: an object to pass to `init`, and those that a submitted job inherits."""

import json
import os
from collections.abc import Mapping
from typing import Any, Final

from skate.api.environments import check

# The variable in which an entrypoint finds its job's runtime environment and metadata.
SUBMITTED_CONFIG: Final = "RAY_JOB_CONFIG_JSON_ENV_VAR"


class JobConfig:
    def __init__(
        self,
        *,
        code_search_path: list[str] | None = None,
        runtime_env: Mapping[str, Any] | None = None,
        metadata: Mapping[str, str] | None = None,
        ray_namespace: str | None = None,
        default_actor_lifetime: str = "non_detached",
    ) -> None:
        self.code_search_path = list(code_search_path or ())
        self.metadata = dict(metadata or {})
        self.ray_namespace = ray_namespace
        self.set_runtime_env(runtime_env)
        self.set_default_actor_lifetime(default_actor_lifetime)

    def set_metadata(self, key: str, value: str) -> None:
        self.metadata[key] = value

    def set_runtime_env(self, runtime_env: Mapping[str, Any] | None, validate: bool = True) -> None:
        check(runtime_env)
        self.runtime_env = dict(runtime_env or {})

    def set_ray_namespace(self, ray_namespace: str) -> None:
        self.ray_namespace = ray_namespace

    def set_default_actor_lifetime(self, default_actor_lifetime: str) -> None:
        if default_actor_lifetime not in ("detached", "non_detached"):
            raise ValueError(
                f"default_actor_lifetime is {default_actor_lifetime!r}; "
                "use 'detached' or 'non_detached'"
            )
        self.default_actor_lifetime = default_actor_lifetime


def with_submitted(*layers: Mapping[str, Any] | None) -> list[Mapping[str, Any] | None]:
    """Put the submitted job's runtime environment, if any, under those that `init` was given."""
    submitted = json.loads(os.environ.get(SUBMITTED_CONFIG, "{}")).get("runtime_env") or {}
    for layer in layers:
        check(layer)
        ours, theirs = _settings(layer or {}), _settings(submitted)
        clashes = sorted(name for name in ours.keys() & theirs.keys() if ours[name] != theirs[name])
        if clashes and os.environ.get("RAY_OVERRIDE_JOB_RUNTIME_ENV") != "1":
            raise ValueError(
                f"The runtime_env of init and that of the submitted job both set "
                f"{', '.join(clashes)}. Remove one, or let init's win with "
                "RAY_OVERRIDE_JOB_RUNTIME_ENV=1"
            )
    return [submitted, *layers]


def _settings(runtime_env: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten an environment into the parts that replace each other."""
    variables = runtime_env.get("env_vars") or {}
    settings = {f"env_vars[{name!r}]": value for name, value in variables.items()}
    for key, value in runtime_env.items():
        if value and key not in ("env_vars", "excludes"):
            settings["pip" if key == "uv" else key] = value
    return settings
