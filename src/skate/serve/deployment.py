"""Deployments, and the applications that binding them makes."""

import copy
import inspect
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from skate import alias
from skate.serve.config import merge_options, resolve_options


class Deployment:
    """A class or function with the options under which it will be served."""

    def __init__(self, func_or_class: Any, name: str, options: dict[str, Any]) -> None:
        if not inspect.isclass(func_or_class) and not inspect.isfunction(func_or_class):
            raise TypeError(f"A deployment is a class or a function, not {func_or_class!r}")
        if not isinstance(name, str) or not name:
            raise TypeError(f"The name of a deployment is a string, not {name!r}")
        self.func_or_class = func_or_class
        self.name = name
        self.given_options = options

    def options(
        self, func_or_class: Any = None, name: str | None = None, **options: Any
    ) -> "Deployment":
        """Return a copy with some options changed."""
        name = self.name if name is None else name
        merged = merge_options(self.given_options, options, f"Deployment {name}")
        return Deployment(func_or_class or self.func_or_class, name, copy.deepcopy(merged))

    def bind(self, /, *args: Any, **kwargs: Any) -> "Application":
        """Give the constructor's arguments. An application among them arrives as a handle."""
        return Application(self, args, kwargs)

    @property
    def ray_actor_options(self) -> dict[str, Any]:
        return {"num_cpus": 1, **self.given_options.get("ray_actor_options", {})}

    def __getattr__(self, name: str) -> Any:
        """Each option can be read as an attribute."""
        if name.startswith("_") or name in ("given_options", "name"):
            raise AttributeError(name)
        return getattr(resolve_options(self.given_options, self.name), name)

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(f"{self.name} is a deployment; use serve.run({self.name}.bind(...))")

    def __repr__(self) -> str:
        return f"Deployment(name={self.name})"


class Application:
    """A deployment with its arguments, ready for `serve.run`."""

    def __init__(
        self, deployment: Deployment, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.deployment = deployment
        self.args = args
        self.kwargs = kwargs


def deployment(_func_or_class: Any = None, name: str | None = None, **options: Any) -> Any:
    """Make a class or function a `Deployment`. The options are those of `DeploymentConfig`."""
    checked = merge_options({}, options, "serve.deployment")

    def decorate(code: Callable[..., Any]) -> Deployment:
        return Deployment(code, name or getattr(code, "__name__", ""), copy.deepcopy(checked))

    return decorate if _func_or_class is None else decorate(_func_or_class)


def answer_as_ray() -> None:
    """Let the code that this process is about to load say `import ray`."""
    alias.install()
    # A first import of this module by that name would put it in the place of the decorator.
    sys.modules["ray.serve.deployment"] = sys.modules[__name__]


if alias.is_installed():
    answer_as_ray()
