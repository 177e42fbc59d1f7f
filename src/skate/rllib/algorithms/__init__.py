"""PPO, IMPALA and APPO."""

from skate.rllib.algorithms.algorithm import Algorithm
from skate.rllib.algorithms.algorithm_config import AlgorithmConfig
from skate.rllib.algorithms.appo import APPO, APPOConfig
from skate.rllib.algorithms.impala import IMPALA, IMPALAConfig
from skate.rllib.algorithms.ppo import PPO, PPOConfig

__all__ = [
    "APPO",
    "IMPALA",
    "PPO",
    "APPOConfig",
    "Algorithm",
    "AlgorithmConfig",
    "IMPALAConfig",
    "PPOConfig",
]
