"""Runtime environments, under the module path that Ray uses."""

from skate.api.environments import RuntimeEnv, RuntimeEnvConfig

__all__ = ["RuntimeEnv", "RuntimeEnvConfig"]
