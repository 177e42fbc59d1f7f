"""What comes between an environment's observations and the module."""

from skate.rllib.connectors.env_to_module.flatten_observations import FlattenObservations

__all__ = ["FlattenObservations"]
