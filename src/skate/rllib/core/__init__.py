"""Modules, their action distributions, and the learners that train them."""

from skate.rllib.core.columns import Columns

DEFAULT_MODULE_ID = "default_policy"
COMPONENT_LEARNER_GROUP = "learner_group"
COMPONENT_LEARNER = "learner"
COMPONENT_RL_MODULE = "rl_module"

__all__ = [
    "COMPONENT_LEARNER",
    "COMPONENT_LEARNER_GROUP",
    "COMPONENT_RL_MODULE",
    "DEFAULT_MODULE_ID",
    "Columns",
]
