"""The node's handle on a fork server, one for each environment (see `runtime.template`)."""

import contextlib
import os
import re

from skate.node.environments import Prepared
from skate.node.spawning import plain_variables, spawn_template
from skate.wire.connection import Connection, adopt_socket
from skate.wire.records import Env

_THREAD_SETTINGS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


class Template:
    def __init__(
        self,
        env: Env,
        threads: int,
        prepared: Prepared,
        log_folder: str,
        spawned: tuple[int, int] | None = None,
    ) -> None:
        self.key = (env, threads)
        variables = _variables(env, threads, prepared)
        # Numerical libraries start their threads on import, and a process with threads cannot fork.
        self.may_preload = all(variables.get(name, "1") == "1" for name in _THREAD_SETTINGS)
        # An interpreter or packages of the user's may not start, and the user must learn why.
        self._log_path = None
        if env.py_executable or prepared.search_path:
            os.makedirs(log_folder, 0o700, exist_ok=True)
            self._log_path = os.path.join(log_folder, f"template-{os.urandom(8).hex()}.log")
        python = env.py_executable
        if python[:2] == ("uv", "run") and not python[-1].startswith("python"):
            python += ("python",)
        self.pid, fd = spawned or spawn_template(
            variables, python, prepared.working_dir, self._log_path
        )
        self.connection = Connection(adopt_socket(fd))
        self.alive = True
        self.has_forked = False

    def take_log(self) -> str:
        text = ""
        if self._log_path:
            with contextlib.suppress(OSError), open(self._log_path, errors="replace") as file:
                text = file.read()[-4000:]
                os.unlink(self._log_path)
        return text


def _variables(env: Env, threads: int, prepared: Prepared) -> dict[str, str]:
    variables = plain_variables(threads)
    for name, value in env.env_vars:
        variables[name] = re.sub(r"\$\{[A-Z0-9_]+\}", "", os.path.expandvars(value))
    if prepared.working_dir and "PYTHONPATH" in dict(env.env_vars):
        entries = variables["PYTHONPATH"].split(os.pathsep)
        variables["PYTHONPATH"] = os.pathsep.join(
            os.path.join(prepared.working_dir, e) for e in entries
        )
    for name, first in (("PYTHONPATH", prepared.search_path), ("PATH", [prepared.programs])):
        if any(first):
            variables[name] = os.pathsep.join(filter(None, (*first, variables.get(name))))
    return variables
