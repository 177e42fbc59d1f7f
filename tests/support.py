"""Helpers for tests that run real processes.

Tests and tasks coordinate through files, which work whatever state the runtime is in.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import textwrap
import time
import uuid
from pathlib import Path

import psutil

import skate as ray

MIB = 2**20

# How long to wait for what must happen. Only a failing test waits this long.
PATIENCE = 30

# How long to watch for what must not happen.
MOMENT = 0.2


def wait_until(condition, what, timeout=PATIENCE):
    """Return the first true value of `condition()`, or fail saying `what` was awaited."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s in vain until {what}"
        time.sleep(0.005)
    return value


def get(refs):
    """`ray.get` that fails instead of hanging."""
    return ray.get(refs, timeout=PATIENCE)


def wait_all(refs):
    """Wait until every reference has resolved, without reading the values."""
    _, pending = ray.wait(refs, num_returns=len(refs), timeout=PATIENCE)
    assert not pending, f"{len(pending)} of {len(refs)} references never resolved"


def stays_pending(*refs):
    """Whether none of the references resolves within a moment."""
    ready, _ = ray.wait(list(refs), timeout=MOMENT)
    return not ready


def available(resource):
    """How much of a resource is free; one that is used up may be left out of the report."""
    return ray.available_resources().get(resource, 0.0)


def require(condition, what):
    """Skip a test that this machine cannot run, except in CI, where that would hide it."""
    import pytest  # Not at the top, since every worker and driver imports this module.

    if not condition:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")


def files_under(folder):
    return [Path(root, name) for root, _, names in os.walk(folder) for name in names]


def is_running(process):
    """Whether a pid or `psutil.Process` is alive. A zombie that nobody has reaped is not."""
    try:
        process = psutil.Process(process) if isinstance(process, int) else process
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_for_exit(pid):
    wait_until(lambda: not is_running(pid), f"process {pid} ends")


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    wait_for_exit(pid)


def hold_gil(seconds):
    """Keep every other thread of this process from running, without using a CPU."""
    ctypes.PyDLL(None).sleep(seconds)  # Unlike CDLL, PyDLL keeps the GIL during a call.


class Journal:
    """Lines that any process can append and read; it counts attempts across crashes."""

    def __init__(self, path):
        self.path = Path(path)

    def write(self, entry=""):
        """Append one line, and return how many there are now."""
        with self.path.open("a") as file:
            file.write(f"{entry}\n")
        return len(self.read())

    def read(self):
        return self.path.read_text().splitlines() if self.path.exists() else []

    def wait_for(self, count):
        wait_until(lambda: len(self.read()) >= count, f"{self.path.name} has {count} entries")
        return self.read()


class Gate:
    """Holds tasks in the middle of their run until the test opens it."""

    def __init__(self, path):
        self._flag = Path(f"{path}.open")
        self._arrivals = Journal(f"{path}.arrivals")

    def open(self):
        self._flag.touch()

    def is_open(self):
        return self._flag.exists()

    def arrive(self):
        self._arrivals.write(os.getpid())

    def pass_through(self):
        """Announce this process, then block until the gate is open."""
        self.arrive()
        wait_until(self.is_open, "the gate opens", timeout=4 * PATIENCE)

    def arrivals(self):
        """The pids that have reached the gate, in order."""
        return [int(pid) for pid in self._arrivals.read()]

    def wait_for_arrivals(self, count=1):
        self._arrivals.wait_for(count)
        return self.arrivals()


class Driver:
    """A program in a process group of its own, as a shell would start it.

    It can import this module. Its output goes to the files `out` and `err` in its working
    folder, so reading it never waits for a descendant that still holds a pipe.
    """

    def __init__(self, folder, source, *arguments):
        self.folder = Path(folder)
        self.folder.mkdir()
        script = self.folder / "program.py"
        script.write_text(textwrap.dedent(source))
        self._mark = uuid.uuid4().hex
        search_path = [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
            "TEST_DRIVER_MARK": self._mark,
        }
        environment.pop("PYTHONUNBUFFERED", None)
        with (self.folder / "out").open("ab") as out, (self.folder / "err").open("ab") as err:
            self.process = subprocess.Popen(
                [sys.executable, script, *map(str, arguments)],
                cwd=self.folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )

    @property
    def stdout(self):
        return (self.folder / "out").read_text(errors="replace")

    @property
    def stderr(self):
        return (self.folder / "err").read_text(errors="replace")

    def wait_for_output(self, text):
        wait_until(
            lambda: text in self.stdout or self.process.poll() is not None, f"{text!r} is printed"
        )
        assert text in self.stdout, f"the driver ended early:\n{self.stderr}"

    def finish(self, status=0, timeout=2 * PATIENCE):
        """Wait for the program to end, and check its exit status."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout)
        actual = self.process.returncode
        assert actual == status, f"exit status {actual}\n{self.stdout[-2000:]}\n{self.stderr}"
        return self

    def processes(self):
        """The driver and all that it started, orphans included: they inherit its mark."""
        found = set(filter(self._is_marked, psutil.process_iter()))
        if self.process.poll() is None:
            found.update(psutil.Process(self.process.pid).children(recursive=True))
        return list(filter(is_running, found))

    def _is_marked(self, process):
        try:
            return process.environ().get("TEST_DRIVER_MARK") == self._mark
        except (psutil.Error, OSError):
            return False

    def close(self):
        self.process.kill()
        self.process.wait()
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
