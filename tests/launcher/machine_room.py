"""Machines as a user would find them, with real sshd and Slurm, and nothing of skate installed.

Host 4 is the user's own. Each has a network, a user database, a home and a temp folder of its own.
"""

import contextlib
import ctypes
import os
import pty
import select
import shutil
import subprocess
import sys
import sysconfig
import textwrap
import time
from importlib import metadata
from pathlib import Path

import psutil
import pytest
import yaml
from namespaces import Namespaces, run
from support import PATIENCE, require, wait_until

import skate
from skate.autoscaler.remote import installation

LAPTOP = 4
SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"
LIBRARIES = ["cloudpickle", "msgspec", "pathspec", "PyYAML"]

_MOUNT = 'mount -t tmpfs run /run && mkdir /run/sshd && mount --bind "$0" /etc/passwd && exec "$@"'


def ip(host):
    return f"192.0.2.{host}"


def require_programs(*names):
    for name in names:
        require(shutil.which(name, path=SYSTEM_PATH), name)


def make_python(folder, libraries):
    """Make an environment that has only these libraries, and return its `bin`."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for library in map(metadata.distribution, libraries):
        for name in {file.parts[0] for file in library.files} - {"..", "__pycache__"}:
            (packages / name).symlink_to(library.locate_file(name))
    return folder / "bin"


class Terminal:
    """A command as somebody at a terminal sees it."""

    def __init__(self, command):
        self._near, far = pty.openpty()
        self._screen = bytearray()
        command = ["setsid", "--ctty", *command]
        self.process = subprocess.Popen(command, stdin=far, stdout=far, stderr=far)

    def type(self, keys):
        os.write(self._near, keys.encode())

    def wait_for(self, text):
        def is_shown():
            while select.select([self._near], [], [], 0)[0]:
                self._screen += os.read(self._near, 9999)
            return text.encode() in self._screen

        wait_until(is_shown, f"the terminal shows {text!r}")


class MachineRoom(Namespaces):
    def build(self):
        super().build()
        self._daemons = []
        self.key = self.home(LAPTOP) / "it's my key"
        self.token = os.urandom(16).hex()
        self.python = make_python(self.folder / "python", LIBRARIES)
        # The user's skate, which a test may change.
        self.snapshot = self.folder / "snapshot"
        shutil.copytree(Path(skate.__file__).parent, self.snapshot / "skate")
        for host in range(1, 5):
            self.temp(host).mkdir()
            self.home(host).mkdir()
            # Like conda's lines, this serves only interactive shells.
            profile = f"case $- in *i*) export PATH={self.python}:$PATH;; esac\n"
            (self.home(host) / ".bashrc").write_text(profile)
            (self.home(host) / "token").write_text(self.token)
            (self.home(host) / ".profile").write_text("echo Welcome\n")
            users = f"root:x:0:0::{self.home(host)}:/bin/bash\nsshd:x:99:99::/run/sshd:/bin/false\n"
            (self.folder / f"passwd{host}").write_text(users)

    def demolish(self):
        super().demolish()
        for daemon in self._daemons:
            daemon.wait()

    def home(self, host):
        return self.folder / f"home{host}"

    def temp(self, host):
        return self.folder / f"temp{host}"

    def share_home(self, *hosts):
        """Give hosts the home of the first, as NFS would."""
        for host in hosts[1:]:
            shutil.rmtree(self.home(host))
            self.home(host).symlink_to(self.home(hosts[0]))
            shutil.copy(self.folder / f"passwd{hosts[0]}", self.folder / f"passwd{host}")

    def on(self, host, *command, **variables):
        """The command line that runs a command on a host."""
        home = self.home(host)
        variables = {"HOME": home, "TMPDIR": self.temp(host), "PATH": SYSTEM_PATH, **variables}
        variables |= {"SLURM_CONF": self.folder / "slurm.conf", "PIP_NO_INDEX": 1}
        mount = ["sh", "-c", _MOUNT, self.folder / f"passwd{host}"]
        settings = [f"{name}={value}" for name, value in variables.items()]
        return [*self.inside(host), *mount, "env", "-i", "-C", home, *settings, *map(str, command)]

    def serve(self, host, *command):
        with (self.folder / "daemons.log").open("ab") as log:
            line = self.on(host, *command)
            self._daemons.append(
                subprocess.Popen(line, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            )

    def start_sshd(self, *hosts):
        require_programs("sshd", "ssh", "rsync")
        host_key = self.folder / "host_key"
        for key in self.key, host_key:
            if not key.exists():
                run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
        for host in hosts:
            (self.folder / f"sshd{host}.pid").unlink(missing_ok=True)
            settings = f"""
                HostKey {host_key}
                AuthorizedKeysFile "{self.key}.pub"
                PidFile {self.folder}/sshd{host}.pid
                SetEnv TMPDIR={self.temp(host)} SLURM_CONF={self.folder}/slurm.conf PIP_NO_INDEX=1
                KexAlgorithms curve25519-sha256
                PasswordAuthentication no
                KbdInteractiveAuthentication no
                StrictModes no
            """
            (config := self.folder / f"sshd{host}.conf").write_text(settings)
            self.serve(host, shutil.which("sshd", path=SYSTEM_PATH), "-De", "-f", config)
        for host in hosts:
            wait_until((self.folder / f"sshd{host}.pid").exists, "sshd listens")

    def start_slurm(self):
        """Host 1 is the login node and controller, and 2 and 3 compute. They share its home."""
        require_programs("munged", "slurmctld", "slurmd", "sbatch", "rsync")
        self.share_home(1, 2, 3)
        (state := self.folder / "slurm").mkdir()
        (state / "key").write_bytes(os.urandom(64))
        files = [f"--{name}-file={state / name}" for name in ("key", "log", "pid", "seed")]
        self.serve(1, "munged", "--foreground", "--force", f"--socket={state}/munge", *files)
        settings = f"""
            ClusterName=test
            SlurmctldHost={os.uname().nodename.partition(".")[0]}({ip(1)})
            AuthInfo=socket={state}/munge
            StateSaveLocation={state}
            SlurmctldPidFile={state}/slurmctld.pid
            SlurmdPidFile={state}/%n.pid
            SlurmdSpoolDir={state}/%n
            ProctrackType=proctrack/linuxproc
            SelectType=select/cons_tres
            SelectTypeParameters=CR_CPU
            SchedulerParameters=batch_sched_delay=0,sched_interval=1
            SlurmdParameters=config_overrides
            ReturnToService=2
            GresTypes=gpu
            NodeName=node2 NodeAddr={ip(2)} NodeHostname=node2 CPUs=2 RealMemory=4000
            NodeName=node3 NodeAddr={ip(3)} NodeHostname=node3 CPUs=2 RealMemory=4000 Gres=gpu:2
            PartitionName=main Nodes=node2,node3 Default=YES
        """
        (self.folder / "slurm.conf").write_text(textwrap.dedent(settings))
        # Slurm asks no more of a GPU than that its device exists.
        for index, device in enumerate(["/dev/null", "/dev/zero"]):
            (state / f"gpu{index}").symlink_to(device)
        (self.folder / "gres.conf").write_text(f"NodeName=node3 Name=gpu File={state}/gpu[0-1]\n")
        # Nothing here uses cgroups. Left to choose, slurmd insists on finding and joining some.
        (self.folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        wait_until((state / "munge").exists, "munge listens")
        self.serve(1, "slurmctld", "-D")
        for host in 2, 3:
            (state / f"node{host}").mkdir()
            self.serve(host, "slurmd", "-D", "-N", f"node{host}")
        wait_until(lambda: self.slurm("sinfo", "-ho", "%t %D") == "idle 2", "both nodes are idle")

    def slurm(self, *command):
        return run(*self.on(1, *command)).strip()

    def jobs(self):
        return self.slurm("squeue", "-ho", "%j").split()

    def leftovers(self, host):
        """What is on a host besides its daemons, and the files of the user and of ssh."""
        daemons = ("sshd", "munged", "slurm")
        processes = [p.info for p in psutil.process_iter(["pid", "name", "cmdline"])]
        pids = self.pids(host)
        return [
            *(p for p in processes if p["pid"] in pids and not p["name"].startswith(daemons)),
            *self.temp(host).iterdir(),
            *self.home(host).glob(".skate"),
        ]

    def wait_until_clean(self, *hosts):
        deadline = time.monotonic() + PATIENCE
        while left := [thing for host in hosts for thing in self.leftovers(host)]:
            assert time.monotonic() < deadline, left
            time.sleep(0.05)

    @contextlib.contextmanager
    def visit(self, host):
        """Give this thread and what it starts a host's network and home, and the user's skate."""
        # The user database stays the machine's own, by which ssh would find the real home.
        config = self.write("ssh.conf", f"UserKnownHostsFile {self.home(host)}/known_hosts", host)
        script = f'#!/bin/sh\nexec {shutil.which("ssh")} -F {config} "$@"'
        wrapper = self.write("bin/ssh", script, host)
        wrapper.chmod(0o755)
        setns = ctypes.CDLL(None).setns
        with (
            open("/proc/thread-self/ns/net") as own,
            open(f"/run/netns/{self.name}{host}") as theirs,
            pytest.MonkeyPatch.context() as patch,
        ):
            patch.setattr(installation, "PACKAGE", self.snapshot / "skate")
            patch.delenv("SKATE_BUILD", raising=False)
            patch.setenv("PIP_NO_INDEX", "1")
            patch.setenv("HOME", str(self.home(host)))
            patch.setenv("TMPDIR", str(self.temp(host)))
            patch.setenv("SLURM_CONF", str(self.folder / "slurm.conf"))
            patch.setenv("PATH", str(wrapper.parent), prepend=":")
            assert setns(theirs.fileno(), 0) == 0
            try:
                yield
            finally:
                assert setns(own.fileno(), 0) == 0

    def write(self, name, text, host=LAPTOP):
        (path := self.home(host) / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text) if isinstance(text, str) else yaml.dump(text))
        return path

    def skate_line(self, *arguments, host=LAPTOP, **variables):
        variables.setdefault("PYTHONPATH", self.snapshot)
        variables.setdefault("RAY_AUTH_TOKEN_PATH", self.home(host) / "token")
        return self.on(host, sys.executable, "-m", "skate", *arguments, **variables)

    def skate(self, *arguments, status=0, input="", **place):
        """Run the command as a user would, and return all that it printed."""
        done = subprocess.run(
            self.skate_line(*arguments, **place),
            input=input,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=3 * PATIENCE,
        )
        assert done.returncode == status, done.stdout
        return done.stdout
