"""A real PostgreSQL server, and ways to look at a storage and its manager from outside."""

import contextlib
import glob
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid

from support import PATIENCE, wait_until

from skate import workflow
from skate.engine import ray
from skate.workflow import client
from skate.workflow.storage.store import Store


def postgres_programs():
    """The folder with `initdb`, which Debian keeps off the PATH."""
    found = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default="")
    return found and os.path.dirname(os.path.realpath(found))


class Postgres:
    """A server that listens only on a socket in its own folder."""

    def __init__(self):
        self._folder = tempfile.mkdtemp(prefix="postgres")
        self._user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
        if self._user:
            shutil.chown(self._folder, self._user)
        assert self._spawn("initdb", "-U", "tests", "-A", "trust", "-E", "UTF8", "-N").wait() == 0
        self.start()

    def _spawn(self, program, *arguments):
        command = [f"{postgres_programs()}/{program}", "-D", f"{self._folder}/data", *arguments]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        return subprocess.Popen(command, user=self._user, cwd=self._folder, **quiet)

    def start(self):
        self._server = self._spawn("postgres", "-k", self._folder, "-c", "listen_addresses=")
        ready = [f"{postgres_programs()}/pg_isready", "-q", "-h", self._folder]
        wait_until(lambda: subprocess.run(ready).returncode == 0, "PostgreSQL is up")

    def crash(self):
        """End it with no checkpoint, so that it has to recover from its log."""
        self._server.send_signal(signal.SIGQUIT)
        self._server.wait(PATIENCE)

    def new_database(self):
        import psycopg

        name = f"d{uuid.uuid4().hex}"
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self._url(name)

    def _url(self, database):
        return f"postgresql://tests@/{database}?host={self._folder}"

    def close(self):
        self.crash()
        shutil.rmtree(self._folder)


@contextlib.contextmanager
def database_of(storage):
    with contextlib.closing(Store(storage)) as store:
        yield store.database


def serial_of(storage, workflow_id):
    with database_of(storage) as database:
        return database.rows("SELECT serial FROM workflows WHERE id = ?", workflow_id)[0][0]


def manager_pid():
    return ray.get(client.manager().__ray_call__.remote(lambda _: os.getpid()), timeout=PATIENCE)


def wait_for_status(workflow_id, status):
    wait_until(lambda: workflow.get_status(workflow_id) == status, f"{workflow_id} is {status}")


def get(refs):
    return ray.get(refs, timeout=2 * PATIENCE)


def command(*arguments, status=0):
    """Run `skate workflow`, and return what it printed."""
    line = [sys.executable, "-m", "skate", "workflow", *arguments]
    done = subprocess.run(line, capture_output=True, text=True, timeout=2 * PATIENCE, cwd="/")
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@ray.remote
def add(*numbers):
    return sum(numbers)


@ray.remote
def noted(runs, name, value=1, *after):
    runs.write(name)
    return value


@ray.remote
def held(gate, value=1):
    gate.pass_through()
    return value


@ray.remote
def fails_until_open(gate, value=1):
    if not gate.is_open():
        raise ConnectionError("the gate is closed")
    return value


@workflow.virtual_actor
class Counter:
    def __init__(self, value=0):
        self.value = value

    def add(self, amount=1):
        self.value += amount
        return self.value

    @workflow.virtual_actor.readonly
    def get(self):
        return self.value


class Tally:
    """`format_1.sql` names this class, and so holds no bytecode of one version of Python."""

    def __init__(self):
        self.items = []

    def note(self, item):
        self.items.append(item)

    def total(self):
        return sum(self.items)


def product_later(a, b):
    """Likewise."""
    return workflow.continuation(ray.remote(product).bind([ray.put(a)], b))


def product(refs, b):
    return ray.get(refs[0]) * b
