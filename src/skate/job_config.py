"""Job settings, under the module path that Ray uses."""

from skate.api.job_config import JobConfig

__all__ = ["JobConfig"]
