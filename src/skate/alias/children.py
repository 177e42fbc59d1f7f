"""Passes the alias on to Python children, through the environment.

An installed skate has a `.pth` file that installs the alias in any interpreter of its environment
that starts with `SKATE_AS_RAY` set. That survives a replaced `PYTHONPATH` and `python -I`, and
leaves other environments alone. Where Python will not read that file (a bare checkout, or
`pip install --target`), a `sitecustomize` on `PYTHONPATH` does the same job.
"""

import os
import site
import sys


def pass_to_children() -> None:
    os.environ["SKATE_AS_RAY"] = sys.prefix
    if _pth_file_is_installed():
        return
    startup = os.path.join(os.path.dirname(__file__), "startup")
    inherited = os.environ.get("PYTHONPATH")
    entries = inherited.split(os.pathsep) if inherited else []
    if startup not in entries:
        os.environ["PYTHONPATH"] = os.pathsep.join([startup, *entries])


def _pth_file_is_installed() -> bool:
    folders = site.getsitepackages()
    if site.ENABLE_USER_SITE:
        folders.append(site.getusersitepackages())
    return any(os.path.exists(os.path.join(folder, "skate_as_ray.pth")) for folder in folders)
