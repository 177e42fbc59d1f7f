"""The networks that choose actions and estimate values."""

from skate.rllib.core.rl_module.rl_module import RLModule, RLModuleSpec

__all__ = ["RLModule", "RLModuleSpec"]
