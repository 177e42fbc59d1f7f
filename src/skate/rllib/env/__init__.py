"""Environments, and the runners that step them."""

from skate.rllib.env.env_context import EnvContext

__all__ = ["EnvContext"]
