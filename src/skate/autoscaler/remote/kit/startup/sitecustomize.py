"""Makes `import ray` give skate in each Python of a cluster's commands, and adds its libraries.

Any Python that inherits `PYTHONPATH` runs this file, so it keeps to syntax that all of them know.
"""

import os
import site
import sys

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]

if sys.hexversion >= 0x030B0000:
    from importlib.util import find_spec

    # Last on the path, so that they hide nothing of the user's. `first_run` installs them.
    _kind = "-".join([str(sys.implementation.cache_tag), os.uname().machine])
    os.environ["SKATE_PACKAGES"] = os.path.join(_here[: -len("/kit/startup")], "packages", _kind)
    site.addsitedir(os.environ["SKATE_PACKAGES"])
    if find_spec("skate"):
        import skate.alias

        skate.alias.install()

# Run the `sitecustomize` that this one hides. If there is none, `site` expects the ImportError.
_this_module = sys.modules.pop("sitecustomize")
__import__("sitecustomize")
