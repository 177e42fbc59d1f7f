"""The node's handle on a fork server, one for each environment (see `runtime.template`)."""

from skate.node.environment import environment, spawn_template
from skate.wire.connection import Connection, adopt_socket
from skate.wire.records import Pairs

_THREAD_SETTINGS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


class Template:
    def __init__(
        self, env_vars: Pairs, threads: int, spawned: tuple[int, int] | None = None
    ) -> None:
        self.key = (env_vars, threads)
        env = environment(env_vars, threads)
        # Numerical libraries start their threads on import, and a process with threads cannot fork.
        self.may_preload = all(env.get(name, "1") == "1" for name in _THREAD_SETTINGS)
        self.pid, fd = spawned or spawn_template(env)
        self.connection = Connection(adopt_socket(fd))
        self.alive = True
        self.has_forked = False
