"""Installs an environment's requirements with uv, into a cache that all of a user's nodes share.

Packages go in a folder in front of the node's own. Uv first says what the node lacks, and only
that is installed. A folder's lock is shared while it is in use and exclusive while it is built or
evicted, and the folder appears whole or not at all.
"""

import contextlib
import hashlib
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Final

from skate import requirements, system
from skate.extras import import_from_extra
from skate.wire.records import Env

# Past this size, or this age, unused environments go, the least recently used first.
CACHE_BYTES: Final = 10 << 30
_CACHE_SECONDS: Final = 7 * 86400
_WORKING_DIR: Final = "RAY_RUNTIME_ENV_CREATE_WORKING_DIR"
# Uv does not read pip's settings, and users of `pip` expect them to hold.
_PIP_SETTINGS: Final = ("INDEX_URL", "EXTRA_INDEX_URL", "FIND_LINKS")
_OF_PIP_ITSELF: Final = {
    *("--disable-pip-version-check", "--no-cache-dir", "--no-cache", "--prefer-binary"),
    *("--retries", "--timeout", "--quiet", "-q"),
}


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
        variables = {**os.environ, **dict(env.env_vars), _WORKING_DIR: working_dir}
        for name in _PIP_SETTINGS:
            if f"PIP_{name}" in variables:
                variables.setdefault(f"UV_{name}", variables[f"PIP_{name}"])
        uv = shutil.which("uv") or import_from_extra("uv", "default").find_uv_bin()
        python = env.py_executable[0] if len(env.py_executable) == 1 else sys.executable
        options = ["--python", python, *_uv_options(env.install_options)]
        if any(map(os.path.isdir, _local_paths(env))):
            options.append("--refresh")

        def install(lines: list[str], *more: str) -> str:
            command = [
                uv,
                "pip",
                "install",
                "-r",
                "-",
                *options,
                *(o for o in more if o not in options),
            ]
            return self._run(command, "\n".join(lines), working_dir or draft, variables, deadline)

        try:
            written = [
                line.replace(f"${{{_WORKING_DIR}}}", working_dir) for line in env.requirements
            ]
            lines, constraints = requirements.expand(written, working_dir or draft)
            # An editable install would point into a working folder that the cache outlasts.
            lines = [re.sub(r"^(-e|--editable)[ =]*", "", line) for line in lines]
            with open(pins := os.path.join(draft, "constraints.txt"), "w") as file:
                file.write("\n".join((*env.constraints, *constraints)))
            into = ("--target", draft, "--compile-bytecode", f"--constraints={pins}")
            if any("--hash" in line for line in lines):
                install(lines, *into, "--require-hashes")
            else:
                plan = install(
                    lines, "--dry-run", "--break-system-packages", f"--constraints={pins}"
                )
                settings = [
                    line for line in lines if line.startswith("-") and not line.startswith("-r")
                ]
                install(
                    [*settings, *re.findall(r"^ \+ (.*)", plan, re.MULTILINE)], *into, "--no-deps"
                )
            os.rename(draft, target)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _run(
        self, command: list[str], text: str, cwd: str, env: dict[str, str], deadline: float | None
    ) -> str:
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
        return output.decode(errors="replace")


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


def _uv_options(options: Iterable[str]) -> list[str]:
    """Say pip's options in uv's words, and leave out those that only steer pip itself."""
    words = ["--color=never", "--no-progress"]
    for option in (remaining := iter(options)):
        if option in ("--retries", "--timeout"):
            next(remaining, None)
        elif option.partition("=")[0] not in _OF_PIP_ITSELF:
            words.append("--reinstall" if option in ("-I", "--ignore-installed") else option)
    return words


def _local_paths(env: Env) -> list[str]:
    words = re.split(r"[\s=\[]+", " ".join((*env.requirements, *env.install_options)))
    return [word.removeprefix("file://") for word in words if word.startswith(("/", "file://"))]


def _last_changes(path: str) -> Iterator[tuple[str, int]]:
    with contextlib.suppress(OSError):
        if not os.path.isdir(path):
            yield path, os.stat(path).st_mtime_ns
            return
        for name in sorted(os.listdir(path)):
            # Building leaves some of these behind, and none is a source.
            if not re.fullmatch(r"\..*|build|venv|__pycache__|.*\.egg-info", name):
                yield from _last_changes(os.path.join(path, name))


def _fingerprint(env: Env) -> str:
    """Hash all that decides what gets installed, with the node's packages and local files."""
    text = " ".join((*env.requirements, *env.install_options))
    changes = [change for path in _local_paths(env) for change in _last_changes(path)]
    own = [path for path in sys.path if path.endswith("-packages") and os.path.isdir(path)]
    changes += [(path, os.stat(path).st_mtime_ns) for path in own]
    variables = sorted({**os.environ, **dict(env.env_vars)}.items())
    settings = [v for v in variables if v[0].startswith(("UV_", "PIP_")) or f"${{{v[0]}}}" in text]
    # Anything but names and versions may mean a file of the working folder.
    where = env.working_dir if re.search(r"[/$]|(^|\s)[.-]|\.whl|\.tar", text) else ""
    facts = (text, env.constraints, env.py_executable, sys.executable, sys.version)
    return hashlib.sha256(repr((facts, changes, settings, where)).encode()).hexdigest()[:24]
