"""RLlib's name for a PyTorch module, which every module here is."""

from skate.rllib.core.rl_module.rl_module import RLModule

TorchRLModule = RLModule
