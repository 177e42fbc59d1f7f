"""Passes the alias on to children, through the environment.

An installed skate has a `.pth` file that installs the alias in any interpreter of its environment
that starts with `SKATE_AS_RAY` set. That survives a replaced `PYTHONPATH` and `python -I`, and
leaves other environments alone. Where Python will not read that file (a bare checkout, or
`pip install --target`), a `sitecustomize` on `PYTHONPATH` does the same job.

The `ray` command is a script in this package, in a folder that goes first on `PATH`.
"""

import os
import site
import sys


def pass_to_children() -> None:
    os.environ["SKATE_AS_RAY"] = sys.prefix
    os.environ["SKATE_PYTHON"] = sys.executable
    _put_first("bin", "PATH", os.defpath)
    if not _pth_file_is_installed():
        _put_first("startup", "PYTHONPATH")


def _put_first(name: str, variable: str, default: str = "") -> None:
    folder = os.path.join(os.path.dirname(__file__), name)
    inherited = os.environ.get(variable, default)
    others = [entry for entry in inherited.split(os.pathsep) if inherited and entry != folder]
    os.environ[variable] = os.pathsep.join([folder, *others])


def _pth_file_is_installed() -> bool:
    folders = site.getsitepackages()
    if site.ENABLE_USER_SITE:
        folders.append(site.getusersitepackages())
    return any(os.path.exists(os.path.join(folder, "skate_as_ray.pth")) for folder in folders)
