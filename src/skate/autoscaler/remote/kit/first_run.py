"""Runs a command of skate in a Python that may lack its libraries, and completes a `start`."""

from __future__ import annotations

import fcntl
import os
import re
import shlex
import subprocess
import sys
from importlib import metadata, util

FOLDER = os.environ["SKATE_FOLDER"]
RAYS_CONFIG = re.compile(r"[~/].*ray_bootstrap_config\.yaml$")


def missing(extra: str) -> list[str]:
    """Return what the shipped build requires, always or for an extra, and this Python lacks."""
    found = []
    for build in metadata.distributions(name="skate", path=[f"{FOLDER}/code"]):
        for line in build.requires or ():
            requirement, _, marker = line.partition(";")
            if re.findall(r"extra == .(\w+)", marker) == extra.split():
                name = re.split(r"[^\w.-]", requirement)[0]
                if not any(metadata.distributions(name=name)):
                    found.append(requirement)
    return found


def install(requirements: list[str]) -> bool:
    target = os.environ["SKATE_PACKAGES"]
    print(f"Installing {', '.join(requirements)} in {target}", flush=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    return not subprocess.call([*pip, "--retries=1", "--target", target, *requirements])


def provide_libraries() -> None:
    os.makedirs(f"{FOLDER}/packages", exist_ok=True)
    with open(f"{FOLDER}/packages/lock", "w") as lock:  # Slurm's jobs share the head's.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if (needed := missing("")) and not install(needed):
            sys.exit(f"{sys.executable} lacks {', '.join(needed)}; install it in setup_commands")
        if (wanted := missing("default")) and not install(wanted):
            print("Going on without those. They are optional, but the dashboard needs some")


def main(arguments: list[str]) -> None:
    if sys.hexversion < 0x030B0000:
        sys.exit(f"skate needs Python 3.11 or later, but {sys.executable} is {sys.version}")
    if not util.find_spec("skate"):
        sys.exit(f"{sys.executable} lacks skate; install it, or remove provider.ship_skate")
    provide_libraries()
    if arguments[:1] == ["start"] and "SKATE_START_FLAGS" in os.environ:
        # The user's flags come later, and so win. But Ray's launcher keeps its file elsewhere, and
        # a start that blocked would never let the launch go on.
        words = [word for word in arguments[1:] if word != "--block"]
        theirs = [RAYS_CONFIG.sub(lambda _: f"{FOLDER}/cluster.yaml", word) for word in words]
        ours = map(os.path.expandvars, shlex.split(os.environ.pop("SKATE_START_FLAGS")))
        arguments = ["start", *ours, *theirs]
        with open(f"{FOLDER}/python", "w") as file:
            file.write(sys.executable)
    sys.stdout.flush()
    os.execv(sys.executable, [sys.executable, f"{FOLDER}/kit/command.py", *arguments])


if __name__ == "__main__":
    main(sys.argv[1:])
