"""Names with which RLlib programs annotate their modules, environments and callbacks."""

from typing import Any

import torch

from skate.rllib.batch import Array
from skate.rllib.env.single_agent_episode import SingleAgentEpisode

TensorType = Array | torch.Tensor
EnvConfigDict = ResultDict = dict[str, Any]
EpisodeType = SingleAgentEpisode
ModuleID = str
