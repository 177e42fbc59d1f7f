"""Installs the alias in a child of `skate run`; see `skate.alias.children`.

Any Python that inherits `PYTHONPATH` runs this file, so it keeps to syntax that all of them know.
"""

import os
import sys

_folder = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _folder]

if os.environ.get("SKATE_AS_RAY") == sys.prefix:
    sys.path.insert(0, os.path.normpath(os.path.join(_folder, "..", "..", "..")))
    try:
        import skate.alias
    finally:
        del sys.path[0]
    skate.alias.install()

# Run the `sitecustomize` that this one hides. If there is none, `site` expects the ImportError.
_this_module = sys.modules.pop("sitecustomize")  # Python 2 empties a module that nobody holds.
__import__("sitecustomize")
