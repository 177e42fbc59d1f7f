"""Names that Ray keeps under `experimental`."""

from skate.api.cluster import get_object_locations
from skate.experimental import internal_kv, tqdm_ray

__all__ = ["get_object_locations", "internal_kv", "tqdm_ray"]
