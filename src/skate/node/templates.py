"""The node's handle on a fork server, one for each environment (see `runtime.template`)."""

import os
import re

from skate import system
from skate.wire.connection import Connection, adopt_socket
from skate.wire.messages import Pairs

_THREAD_SETTINGS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def environment(env_vars: Pairs, threads: int) -> dict[str, str]:
    env = {"OMP_NUM_THREADS": str(threads), **os.environ}
    for name, value in env_vars:
        env[name] = re.sub(r"\$\{(\w+)\}", lambda match: os.environ.get(match[1], ""), value)
    return env


def spawn(env: dict[str, str]) -> tuple[int, int]:
    # Unbuffered, so that what native code prints is not lost when a worker is killed.
    return system.spawn_python("skate.runtime.template", env, ["-u"])


class Template:
    def __init__(self, env_vars: Pairs, threads: int) -> None:
        self.key = (env_vars, threads)
        env = environment(env_vars, threads)
        # Numerical libraries start their threads on import, and a process with threads cannot fork.
        self.may_preload = all(env.get(name, "1") == "1" for name in _THREAD_SETTINGS)
        self.pid, fd = spawn(env)
        self.connection = Connection(adopt_socket(fd))
        self.alive = True
        self.has_forked = False
