"""Getting an engine ready to be timed, and weighing its installation."""

import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from benchmarks.model import BENCHMARKS, Engine

ENVIRONMENTS = BENCHMARKS / ".venvs"

# Finds the package without importing it. Files that do not compile are not the harness's concern.
COMPILE_PACKAGE = """
import compileall, importlib.util, sys
spec = importlib.util.find_spec(sys.argv[1])
if spec is None:
    sys.exit(f"{sys.argv[1]} is not installed for {sys.executable}")
for folder in spec.submodule_search_locations:
    compileall.compile_dir(folder, quiet=2)
"""


def prepare(engine: Engine, python: str | None, wrapper: list[str]) -> str:
    """Return the interpreter for the engine, with the engine installed and compiled."""
    python = python or (_own_environment(engine) if engine.requirements else sys.executable)
    if engine.package:
        subprocess.run([*wrapper, python, "-c", COMPILE_PACKAGE, engine.package], check=True)
    return python


def installed_bytes(engine: Engine) -> int:
    """What a plain `pip install` puts on disk: the package, its dependencies and bytecode."""
    with tempfile.TemporaryDirectory() as target:
        _pip_install(sys.executable, "--target", target, engine.plain_install)
        return sum(path.stat().st_size for path in Path(target).rglob("*") if path.is_file())


def _own_environment(engine: Engine) -> str:
    # One for each engine, so that a package that will not install costs only its own figures.
    folder = ENVIRONMENTS / engine.name
    python, installed = str(folder / "bin" / "python"), folder / "installed.txt"
    wanted = "\n".join(engine.requirements)
    if not installed.exists() or installed.read_text() != wanted:
        print(f"installing {engine.title} into {folder}", file=sys.stderr)
        venv.create(folder, clear=True, symlinks=True, with_pip=True)
        _pip_install(python, *engine.requirements)
        installed.write_text(wanted)
    return python


def _pip_install(python: str, *arguments: str) -> None:
    quiet = ("--quiet", "--disable-pip-version-check", "--no-warn-conflicts")
    command = [python, "-m", "pip", "install", *quiet, *arguments]
    subprocess.run(command, stdout=sys.stderr, check=True)
