"""Running one program in a clean environment, and leaving nothing of it behind."""

import contextlib
import os
import signal
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple


class Outcome(NamedTuple):
    output: str
    error: str | None


def launch(command: list[str], variables: dict[str, str], timeout: float) -> Outcome:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        log = Path(scratch, "output")
        # A file, since a pipe stays open for as long as any straggler holds it.
        with log.open("wb") as output:
            process = subprocess.Popen(
                command,
                env=_environment(scratch) | variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            status = process.wait(timeout)
            error = f"exit status {status}" if status else None
        except subprocess.TimeoutExpired:
            error = f"no end after {timeout:g} s"
        finally:
            _end_process_group(process)
        return Outcome(log.read_text(errors="replace"), error)


def _environment(scratch: str) -> dict[str, str]:
    # Bytecode is cached as on a user's machine, the cases' assertions stay on, and no program
    # joins a cluster that happens to be running.
    dropped = ("PYTHONDONTWRITEBYTECODE", "PYTHONOPTIMIZE", "RAY_ADDRESS", "SKATE_ADDRESS")
    kept = {name: value for name, value in os.environ.items() if name not in dropped}
    return kept | {"RAY_TMPDIR": scratch, "RAY_USAGE_STATS_ENABLED": "0"}


def _end_process_group(process: subprocess.Popen) -> None:
    for request in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, request)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(5)
