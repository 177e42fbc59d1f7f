"""Starting a template's process. This imports little, so that a new node can do it first."""

import os

from skate import system

Pairs = tuple[tuple[str, str], ...]


def environment(env_vars: Pairs, threads: int) -> dict[str, str]:
    env = {"OMP_NUM_THREADS": str(threads), **os.environ}
    for name, value in env_vars:
        import re

        env[name] = re.sub(r"\$\{(\w+)\}", lambda match: os.environ.get(match[1], ""), value)
    return env


def spawn_template(env: dict[str, str]) -> tuple[int, int]:
    # Unbuffered, so that what native code prints is not lost when a worker is killed.
    return system.spawn_python("skate.runtime.template", env, ["-u"])
