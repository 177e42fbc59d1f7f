"""The runtime context, under the module path that Ray uses."""

from skate.api.runtime_context import RuntimeContext, get_runtime_context

__all__ = ["RuntimeContext", "get_runtime_context"]
