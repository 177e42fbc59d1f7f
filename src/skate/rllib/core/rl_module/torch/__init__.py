"""RLlib's path for the base of custom modules."""

from skate.rllib.core.rl_module.torch.torch_rl_module import TorchRLModule

__all__ = ["TorchRLModule"]
