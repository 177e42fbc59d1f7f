"""`with_parameters`, `with_resources` and `durable`.

Each amends one `Recipe` and wraps the original afresh, so their order does not matter, and the
original is never changed.
"""

import dataclasses
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from skate.tune import registry
from skate.tune.resources import PlacementGroupFactory, as_factory
from skate.tune.trainable import Trainable
from skate.tune.trees import Config

# For each name that `durable` has registered: the original, and what was made of it.
_durables: dict[str, tuple[Any, Any]] = {}


@dataclass(frozen=True)
class Recipe:
    target: Any
    name: str
    parameters: Mapping[str, Any] = field(default_factory=dict)
    # A PlacementGroupFactory, or a function of the config.
    resources: Any = None
    durable: bool = False
    is_registered: bool = False

    @property
    def is_class(self) -> bool:
        return inspect.isclass(self.target)

    @property
    def can_save(self) -> bool:
        """Whether Tune can ask for a checkpoint. A function makes them when it likes."""
        return self.is_class and (
            self.target.save_checkpoint is not Trainable.save_checkpoint
            or self.target.save is not Trainable.save
        )

    def resources_for(self, config: Config) -> PlacementGroupFactory:
        if self.resources is None and self.is_class:
            return as_factory(self.target.default_resource_request(config))
        return as_factory(self.resources(config) if callable(self.resources) else self.resources)

    def build(self) -> Any:
        """Return a trainable of the same kind as the target, which also works outside Tune."""
        if not self.is_class:
            return _WrappedFunction(self)
        target, parameters = self.target, self.parameters

        def setup(trainable: Any, config: Any, **more: Any) -> None:
            target.setup(trainable, config, **{**parameters, **more})

        members = {
            "__module__": target.__module__,
            "__doc__": target.__doc__,
            "_recipe": self,
            "setup": setup,
            "default_resource_request": staticmethod(self.resources_for),
        }
        return type(target)(self.name, (target,), members)


class _WrappedFunction:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self.__name__ = recipe.name

    def __call__(self, config: Config) -> Any:
        return self._recipe.target(config, **self._recipe.parameters)


def recipe_of(trainable: Any) -> Recipe:
    if isinstance(trainable, str):
        recipe = recipe_of(registry.get_trainable_cls(trainable))
        return dataclasses.replace(recipe, name=trainable, is_registered=True)
    if isinstance(trainable, _WrappedFunction):
        return trainable._recipe
    if inspect.isclass(trainable):
        if not issubclass(trainable, Trainable):
            raise ValueError(f"The class {trainable.__name__} must inherit from tune.Trainable")
        inherited = getattr(trainable, "_recipe", None)
        durable = bool(inherited and inherited.durable)
        own: Recipe | None = vars(trainable).get("_recipe")
        return own or Recipe(trainable, trainable.__name__, durable=durable)
    if hasattr(trainable, "as_trainable"):
        return recipe_of(trainable.as_trainable())
    if not callable(trainable):
        raise ValueError(
            f"The trainable is {trainable!r}; use a function of the config, a subclass of "
            "tune.Trainable, or a registered name"
        )
    named = getattr(trainable, "func", trainable)
    return Recipe(trainable, getattr(named, "__name__", type(named).__name__).strip("<>"))


def with_parameters(trainable: Any, **kwargs: Any) -> Any:
    """Pass large values to the function, or to `setup`. They travel once, by the object store."""
    recipe = recipe_of(trainable)
    return dataclasses.replace(recipe, parameters={**recipe.parameters, **kwargs}).build()


def with_resources(trainable: Any, resources: Any) -> Any:
    """`resources` is a dict, a `PlacementGroupFactory`, or a function of the config."""
    resources = resources if callable(resources) else as_factory(resources)
    return dataclasses.replace(recipe_of(trainable), resources=resources).build()


def durable(trainable: Any) -> Any:
    """Return a trainable whose every iteration is in storage before the next begins.

    A class is checkpointed each time. A function's state is whatever checkpoint it reports.
    For a registered name such as "PPO", the result is registered too, as "DurablePPO".
    """
    recipe = recipe_of(trainable)
    original = registry.get_trainable_cls(trainable) if isinstance(trainable, str) else trainable
    if recipe.durable:
        return original
    name = f"Durable{recipe.name}" if recipe.is_registered else recipe.name
    wrapped = dataclasses.replace(recipe, name=name, durable=True).build()
    if not isinstance(trainable, str):
        return wrapped
    if name not in _durables or _durables[name][0] is not original:
        _durables[name] = (original, wrapped)
    registry.register_trainable(name, _durables[name][1])
    return _durables[name][1]
