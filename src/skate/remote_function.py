"""Remote functions, under the module path that Ray uses."""

from skate.api.remote_function import RemoteFunction

__all__ = ["RemoteFunction"]
