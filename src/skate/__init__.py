"""Tasks, actors and shared objects for Python: a drop-in replacement for Ray."""

from skate.version import __version__ as __version__
