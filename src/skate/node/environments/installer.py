"""Installs an environment's requirements with uv, into a cache that all of a user's nodes share.

Packages go in a folder in front of the node's own. The resolver prefers the versions that the
node has, and those are not installed again. A folder's lock is shared while it is in use and
exclusive while it is built or evicted, and the folder appears whole or not at all.
"""

import contextlib
import hashlib
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import time
from typing import Final

from skate import system
from skate.extras import import_from_extra
from skate.wire.records import Env

# Past this size, or this age, unused environments go, the least recently used first.
CACHE_BYTES: Final = 10 << 30
_CACHE_SECONDS: Final = 7 * 86400
_WORKING_DIR: Final = "RAY_RUNTIME_ENV_CREATE_WORKING_DIR"
# Uv does not read pip's settings, and users of `pip` expect them to hold.
_PIP_SETTINGS: Final = ("INDEX_URL", "EXTRA_INDEX_URL", "FIND_LINKS")


class Installer:
    def __init__(self, temp_dir: str) -> None:
        self._temp_dir = temp_dir
        self._running: set[int] = set()

    def install(self, env: Env, working_dir: str, deadline: float | None) -> tuple[str, int]:
        """Return the folder of packages, and a descriptor to keep open while it is in use."""
        cache = os.path.join(system.private_folder(self._temp_dir, create=True), "environments")
        os.makedirs(cache, exist_ok=True)
        target = os.path.join(cache, _fingerprint(env))
        lock = os.open(target + ".lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            while not (system.try_lock(lock, shared=True) and os.path.isdir(target)):
                if system.try_lock(lock, shared=False):
                    if not os.path.isdir(target):
                        self._build(env, working_dir, target, deadline)
                        evict(cache)
                    continue
                system.unlock(lock)
                if deadline is not None and time.monotonic() > deadline:
                    raise TimeoutError("another node's build outlasted setup_timeout_seconds")
                time.sleep(0.02)
            os.utime(target)
        except BaseException:
            os.close(lock)
            raise
        return target, lock

    def stop(self) -> None:
        for pid in list(self._running):
            system.kill_family(pid)

    def _build(self, env: Env, working_dir: str, target: str, deadline: float | None) -> None:
        draft = target + ".draft"
        shutil.rmtree(draft, ignore_errors=True)
        os.mkdir(draft)
        settings = {
            f"UV_{n}": os.environ[f"PIP_{n}"] for n in _PIP_SETTINGS if f"PIP_{n}" in os.environ
        }
        variables = {**settings, **os.environ, **dict(env.env_vars), _WORKING_DIR: working_dir}
        uv = shutil.which("uv") or import_from_extra("uv", "default").find_uv_bin()
        python = env.py_executable[0] if len(env.py_executable) == 1 else sys.executable

        def run(*arguments: str, lines: list[str]) -> None:
            command = [
                uv,
                "pip",
                *arguments,
                "--python",
                python,
                "--no-progress",
                *env.install_options,
            ]
            self._run(command, "\n".join(lines), working_dir or draft, variables, deadline)

        try:
            present, pins = _installed() if python == sys.executable else [], f"{draft}/pins.txt"
            with open(pins, "w") as file:
                file.write("\n".join(present))
            plain = ("--no-header", "--no-annotate", "--emit-index-url", "--emit-find-links")
            run("compile", "-", "--quiet", "-o", pins, *plain, lines=list(env.requirements))
            with open(pins) as file:
                needed = [line for line in file.read().splitlines() if line not in present]
            run(
                "install",
                "-r",
                "-",
                "--no-deps",
                "--compile-bytecode",
                "--target",
                draft,
                lines=needed,
            )
            os.rename(draft, target)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _run(
        self, command: list[str], text: str, cwd: str, env: dict[str, str], deadline: float | None
    ) -> None:
        pipe, merged = subprocess.PIPE, subprocess.STDOUT
        with subprocess.Popen(
            command,
            stdin=pipe,
            stdout=pipe,
            stderr=merged,
            cwd=cwd,
            env=env,
            start_new_session=True,
        ) as process:
            self._running.add(process.pid)
            try:
                timeout = None if deadline is None else deadline - time.monotonic()
                output, _ = process.communicate(text.encode(), timeout)
            except subprocess.TimeoutExpired:
                system.kill_family(process.pid)
                raise TimeoutError("the installer outlasted setup_timeout_seconds") from None
            finally:
                self._running.remove(process.pid)
        if process.returncode:
            raise RuntimeError(f"uv failed:\n{output.decode(errors='replace')[-8000:]}")


def evict(cache: str, most_bytes: int = CACHE_BYTES) -> None:
    total = 0
    folders = [entry for entry in os.scandir(cache) if "." not in entry.name]
    for entry in sorted(folders, key=lambda entry: -entry.stat().st_mtime):
        with contextlib.suppress(FileNotFoundError), open(entry.path + ".lock") as lock:
            total += sum(
                os.lstat(f"{d}/{n}").st_size for d, _, names in os.walk(entry) for n in names
            )
            is_spare = total > most_bytes or time.time() - entry.stat().st_mtime > _CACHE_SECONDS
            if is_spare and system.try_lock(lock.fileno(), shared=False):
                shutil.rmtree(entry.path + ".draft", ignore_errors=True)
                os.rename(entry.path, entry.path + ".draft")
                shutil.rmtree(entry.path + ".draft")


def _installed() -> list[str]:
    names = {d.name: d.version for d in importlib.metadata.distributions() if d.name}
    return [f"{re.sub(r'[-_.]+', '-', name).lower()}=={version}" for name, version in names.items()]


def _fingerprint(env: Env) -> str:
    """Hash all that decides what gets installed, with the node's packages and local files."""
    words = [word for line in (*env.requirements, *env.install_options) for word in line.split()]
    paths = [word.removeprefix("file://") for word in words if word.startswith(("/", "file://"))]
    paths += [path for path in sys.path if os.path.basename(path) == "site-packages"]
    changed = [(path, os.stat(path).st_mtime_ns) for path in paths if os.path.exists(path)]
    is_relative = any(_WORKING_DIR in word or word.startswith(".") or "/" in word for word in words)
    variables = [
        pair for pair in env.env_vars if pair[0].startswith("UV_") or pair[0] in str(words)
    ]
    facts = (env.requirements, env.install_options, env.py_executable, sys.executable, sys.version)
    where = env.working_dir if is_relative else ""
    return hashlib.sha256(repr((facts, changed, where, variables)).encode()).hexdigest()[:24]
