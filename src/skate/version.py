"""Skate's own version, and the version of Ray whose behaviour it follows."""

__version__ = "0.1.0"
RAY_VERSION = "2.61.0"
# Programs print this, and some compare it between machines. Skate is no build of Ray.
RAY_COMMIT = f"skate-{__version__}"
