"""Skate's own version, and the version of Ray whose behaviour it follows."""

__version__ = "0.1.0"
RAY_VERSION = "2.61.0"
