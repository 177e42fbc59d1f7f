"""Makes `ray` another name for `skate`, in a process and in its Python children.

Every child of `skate run` imports this package as it starts, whether or not it goes on to use Ray.
So nothing here imports the core, or even `typing`, before it has to.
"""

import sys

from skate import version
from skate.alias.finder import RayFinder
from skate.alias.missing import explain_missing_modules

__all__ = ["install", "is_installed", "reported_version"]

_finder = RayFinder()


def install() -> None:
    """From now on, `ray` and its submodules are skate's own modules in this process."""
    if is_installed():
        return
    # A start-up hook that ran before ours may have loaded the real Ray.
    for name in [name for name in sys.modules if name.partition(".")[0] == "ray"]:
        del sys.modules[name]
    sys.meta_path.insert(0, _finder)
    explain_missing_modules()


def is_installed() -> bool:
    return _finder in sys.meta_path


def reported_version() -> str:
    """The value of `__version__`. Libraries that take us for Ray compare it with Ray's releases."""
    return version.RAY_VERSION if is_installed() else version.__version__
