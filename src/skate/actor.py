"""Actors, under the module path that Ray gives them."""

from skate.api.actor_class import ActorClass, method
from skate.api.actor_handle import ActorHandle, ActorMethod
from skate.runtime.actor_host import exit_actor

ActorProxy = ActorHandle

__all__ = ["ActorClass", "ActorHandle", "ActorMethod", "ActorProxy", "exit_actor", "method"]
