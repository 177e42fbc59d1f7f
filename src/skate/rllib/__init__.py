"""Reinforcement learning with RLlib's API: PPO, IMPALA and APPO, on PyTorch and Gymnasium.

Runners (`env/`) act with a module (`core/rl_module/`) and return a `Batch` of steps; a learner
(`core/`) turns batches into new weights. Each file in `algorithms/` says when, and by what loss.
"""

from skate.extras import import_from_extra

import_from_extra("torch", "rllib")
_gymnasium = import_from_extra("gymnasium", "rllib").__version__
if _gymnasium.startswith("0."):
    raise ImportError(f"skate.rllib needs Gymnasium 1.0 or later; upgrade from {_gymnasium}")
