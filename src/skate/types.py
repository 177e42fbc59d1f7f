"""The type of references, under the module path that Ray uses."""

from skate.runtime.object_ref import ObjectRef

__all__ = ["ObjectRef"]
