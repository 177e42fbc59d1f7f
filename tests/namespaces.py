"""Hosts in network namespaces, joined by a switch of their own."""

import contextlib
import os
import shutil
import signal
import subprocess
from pathlib import Path

from support import PATIENCE, require


def run(*command, input=None):
    done = subprocess.run(
        command, input=input, capture_output=True, text=True, timeout=3 * PATIENCE
    )
    assert done.returncode == 0, f"{command[:8]}\n{done.stdout}\n{done.stderr}"
    return done.stdout


class Namespaces:
    """Hosts 1 to 4, at 192.0.2.x. Namespace 0 is the switch, and none has a route out."""

    def __init__(self, name, folder):
        self.name, self.folder = name, Path(folder)

    @classmethod
    @contextlib.contextmanager
    def built(cls, folder):
        require(os.geteuid() == 0 and shutil.which("ip"), "root and ip")
        trial = subprocess.run(["unshare", "--net", "--mount", "true"])
        require(trial.returncode == 0, "namespaces")
        network = cls(f"skate-{os.urandom(4).hex()}-", folder)
        try:
            network.build()
            yield network
        finally:
            network.demolish()

    def build(self):
        for host in range(5):
            run("ip", "netns", "add", f"{self.name}{host}")
        switch = ["link add switch type bridge", "link set switch up"]
        for host in range(1, 5):
            switch.append(f"link add port{host} type veth peer name eth0 netns {self.name}{host}")
            switch.append(f"link set port{host} master switch up")
        run("ip", "-n", f"{self.name}0", "-batch", "-", input="\n".join(switch))
        for host in range(1, 5):
            lines = f"addr add 192.0.2.{host}/24 dev eth0\nlink set eth0 up\nlink set lo up"
            run("ip", "-n", f"{self.name}{host}", "-batch", "-", input=lines)

    def demolish(self):
        for host in range(5):
            if Path("/run/netns", f"{self.name}{host}").exists():
                self.kill(host)
                run("ip", "netns", "delete", f"{self.name}{host}")

    def inside(self, host):
        """What goes before a command to run it on a host, where it also has mounts of its own."""
        return ["ip", "netns", "exec", f"{self.name}{host}"]

    def pids(self, host):
        return [int(pid) for pid in run("ip", "netns", "pids", f"{self.name}{host}").split()]

    def kill(self, host, module=""):
        """Kill a host's processes, or only the one that runs a module."""
        for pid in self.pids(host):
            with contextlib.suppress(ProcessLookupError, FileNotFoundError):
                if module in Path(f"/proc/{pid}/cmdline").read_text():
                    os.kill(pid, signal.SIGKILL)
