"""A joblib backend that runs calls as tasks."""

__all__ = ["register_ray"]


def register_ray() -> None:
    """Make `joblib.parallel_config(backend="ray", ray_remote_args=...)` available."""
    from joblib import register_parallel_backend

    from skate.util.joblib.ray_backend import RayBackend

    register_parallel_backend("ray", RayBackend)
