"""Runs commands on a machine and copies files to it: this one, or another through `ssh`."""

import base64
import os
import shlex
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Sequence
from typing import Final, Self

from skate import system
from skate.autoscaler.config import Auth

_LINES_SHOWN: Final = 20
_SSH_OPTIONS: Final = (
    # A first key is remembered, and a changed one refused.
    "StrictHostKeyChecking=accept-new",
    "ConnectTimeout=15",
    "ServerAliveInterval=10",
    "LogLevel=ERROR",
    # What the user's own config may have for logging in by hand.
    "RequestTTY=no",
    "RemoteCommand=none",
)


class CommandError(RuntimeError):
    """A command failed. The text names the host, and ends as the command's output did."""


def run_program(
    command: Sequence[str], what: str, input: bytes = b"", env: dict[str, str] | None = None
) -> str:
    """Return what a program prints. An error says that `what` failed."""
    done = subprocess.run(command, input=input, capture_output=True, env=env)
    if done.returncode:
        raise _failure(what, done.returncode, done.stdout + done.stderr)
    return done.stdout.decode(errors="replace")


def last_lines(output: bytes) -> str:
    return "\n".join(output[-4000:].decode(errors="replace").strip().splitlines()[-_LINES_SHOWN:])


def from_home(path: str) -> str:
    """Rewrite a host's path so that it needs no shell, given that commands start at home."""
    return "." + path[1:] if path.partition("/")[0] == "~" else os.path.join(".", path)


def _failure(what: str, status: int, output: bytes) -> CommandError:
    shown = last_lines(output)
    return CommandError(f"{what} failed with exit status {status}" + (shown and f":\n{shown}"))


class Host:
    """This machine. A script is for bash, and starts in the home folder."""

    def __init__(self) -> None:
        self.name = os.uname().nodename

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def search_path(self) -> str:
        """What goes first on PATH there, whatever the user's profile does."""
        return f"{os.path.dirname(sys.executable)}:{os.environ.get('PATH', os.defpath)}:"

    def do(self, script: str, what: str, input: bytes = b"") -> None:
        """Run a script of our own."""
        run_program(self._command(script), f"On {self.name}, {what}", input)

    def ask(self, script: str, what: str) -> list[str]:
        """Return the words that a script prints, without what the user's profile does."""
        command = self._command(f"printf '\\0'\n{script}")
        try:
            return run_program(command, f"On {self.name}, {what}").partition("\0")[2].split()
        except CommandError as error:
            raise CommandError(str(error).replace("\0", "")) from None

    def start(self, script: str, stdin: int) -> subprocess.Popen[bytes]:
        """Start a script whose output and errors are to be read."""
        command = self._command(script)
        return subprocess.Popen(
            command, stdin=stdin, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )

    def follow(self, script: str, what: str, echo: bool) -> None:
        """Run a script that may print any amount, and with `echo` show that as it comes."""
        recent: deque[bytes] = deque(maxlen=_LINES_SHOWN)
        with self.start(script, subprocess.DEVNULL) as process:
            assert process.stdout
            while line := process.stdout.readline(2**16):
                if echo:
                    print("   ", line.decode(errors="replace").rstrip("\n"), flush=True)
                else:
                    recent.append(line)
        if process.returncode:
            raise _failure(f"On {self.name}, {what}", process.returncode, b"".join(recent))

    def interact(self, script: str, ports: Sequence[int] = ()) -> int:
        """Give a script this process's input and output, and return its exit status."""
        on_terminal = sys.stdin.isatty() and sys.stdout.isatty()
        options = ["-t"] * on_terminal
        if ports:
            # A connection of its own, so that a port that is taken is an error.
            options += ["-S", "none", "-oExitOnForwardFailure=yes"]
            options += [f"-L{port}:localhost:{port}" for port in ports]
        status = subprocess.call(self._command(script, options))
        return status if status >= 0 else 128 - status

    def upload(self, source: str, target: str, filters: Sequence[str] = ()) -> None:
        """Copy as rsync does, making the target's parents."""
        target = from_home(target)
        parent = os.path.dirname(target)
        self.do(f"mkdir -p {shlex.quote(parent)}", f"making the folder {parent}")
        self._rsync(_here(source), self._there(target), filters)

    def download(self, source: str, target: str, filters: Sequence[str] = ()) -> None:
        os.makedirs(os.path.dirname(_here(target)), exist_ok=True)
        self._rsync(self._there(from_home(source)), _here(target), filters)

    def _rsync(self, source: str, target: str, filters: Sequence[str]) -> None:
        # Owners are left out, since users' numbers differ between machines.
        command = ["rsync", "-rlpts", *self._rsync_options(), *filters, source, target]
        run_program(command, f"Copying {source} to {target}")

    def _command(self, script: str, ssh_options: Sequence[str] = ()) -> list[str]:
        return ["bash", "-c", f"cd || exit\n{script}"]

    def _there(self, path: str) -> str:
        return os.path.join(os.path.expanduser("~"), path)

    def _rsync_options(self) -> list[str]:
        return []


class SshHost(Host):
    """Another machine. Inside `with`, all commands share one connection."""

    def __init__(
        self, name: str, auth: Auth, through: "SshHost | None" = None, is_new: bool = False
    ) -> None:
        self.name = name
        self._ssh = ["ssh", *(f"-o{option}" for option in _SSH_OPTIONS)]
        if is_new:  # A key that is known for its address was an earlier machine's.
            self._ssh.append("-oUserKnownHostsFile=/dev/null")
        if auth.ssh_user:
            self._ssh += ["-l", auth.ssh_user]
        if auth.ssh_private_key:
            self._ssh += ["-oIdentitiesOnly=yes", "-i", os.path.expanduser(auth.ssh_private_key)]
        if through:
            jump = shlex.join([*through._ssh, through.name]).replace("%", "%%")
            self._ssh.append(f"-oProxyCommand={jump} -W '[%h]:%p'")
        elif auth.ssh_proxy_command:
            self._ssh.append(f"-oProxyCommand={auth.ssh_proxy_command}")

    def __enter__(self) -> Self:
        # Not in TMPDIR, whose name may be too long for a socket's.
        folder = tempfile.mkdtemp(prefix="skate-ssh-", dir="/tmp")
        self._remover, self._keep = system.remove_on_close(folder)
        self._socket = f"{folder}/socket"
        self._ssh += ["-oControlMaster=auto", "-oControlPersist=60", "-S", self._socket]
        return self

    def __exit__(self, *exception: object) -> None:
        if os.path.exists(self._socket):
            subprocess.run([*self._ssh, "-O", "exit", self.name], capture_output=True)
        os.close(self._keep)
        os.waitpid(self._remover, 0)

    def search_path(self) -> str:
        return ""

    def _command(self, script: str, ssh_options: Sequence[str] = ()) -> list[str]:
        # The login shell reads this first, and csh and fish do not quote as bash does.
        encoded = base64.b64encode(f"cd || exit\n{script}".encode(errors="surrogateescape"))
        line = f"""bash -c 'eval "$(echo {encoded.decode()} | base64 -d)"'"""
        return [*self._ssh, *ssh_options, self.name, line]

    def _there(self, path: str) -> str:
        return f"[{self.name}]:{path}" if ":" in self.name else f"{self.name}:{path}"

    def _rsync_options(self) -> list[str]:
        # Inside quotes, rsync reads a doubled one as itself.
        words = ("'" + word.replace("'", "''") + "'" for word in self._ssh)
        return ["-z", "-e", " ".join(words)]


def _here(path: str) -> str:
    """Rsync would take a relative path with a colon for a host's."""
    return os.path.join(os.getcwd(), os.path.expanduser(path))
