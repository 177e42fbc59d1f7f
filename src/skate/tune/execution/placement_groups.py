"""Where Ray keeps `PlacementGroupFactory`."""

from skate.tune.resources import PlacementGroupFactory

__all__ = ["PlacementGroupFactory"]
