"""A head with its HTTP server, started as a user starts one."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import psutil
from support import kill, wait_for_exit, wait_until

from skate.api import discovery
from skate.job_submission import JobSubmissionClient

SKATE = [sys.executable, "-m", "skate"]


class JobHead:
    def __init__(self, folder, flags="", **variables):
        self.folder = Path(folder)
        self.variables = {**os.environ, "RAY_TMPDIR": str(self.folder), **variables}
        # As if the environment had never been activated.
        self.variables["PATH"] = os.defpath
        self._flags, self._port = flags, 0
        self.start()

    def start(self):
        flags = f"--port={self._port} --dashboard-port=0 --num-cpus=2 {self._flags}"
        output = self.skate(f"start --head {flags}")
        self.address, self._port = re.search(r"start --address=(.*:(\d+))", output).groups()
        self.client = JobSubmissionClient(self.address)
        self.url = self.client.get_address()

    def stop(self):
        self.skate("stop -f")

    def skate(self, line, status=0):
        done = subprocess.run(
            [*SKATE, *shlex.split(line)], capture_output=True, text=True, env=self.variables
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def kill(self, *roles):
        server = self.server()
        for role in roles:
            records = discovery.read_records(discovery.private_folder(str(self.folder)))
            [pid] = [record.pid for record in records if record.role == role and record.is_alive()]
            kill(pid)
        if "head node" in roles:
            wait_for_exit(server)

    def server(self):
        port = int(self.url.rpartition(":")[2])
        listening = [c for c in psutil.net_connections("tcp") if c.status == psutil.CONN_LISTEN]
        return next(c.pid for c in listening if c.laddr.port == port)

    def submit(self, entrypoint, **settings):
        return self.client.submit_job(entrypoint=entrypoint, **settings)

    def ended(self, id):
        wait_until(lambda: self.client.get_job_status(id).is_terminal(), f"{id} ends")
        return self.client.get_job_info(id)

    def output(self, id):
        """The log, without the line that names the entrypoint."""
        first = f"Running entrypoint for job {id}: {self.client.get_job_info(id).entrypoint}\n"
        return self.client.get_job_logs(id).removeprefix(first)

    def printed(self, id, text):
        wait_until(lambda: text in self.output(id), f"{id} prints {text!r}")
        return self.output(id)

    def run(self, entrypoint, **settings):
        id = self.submit(entrypoint, **settings)
        job = self.ended(id)
        assert job.status == "SUCCEEDED", job.message
        return self.output(id)


def python(source):
    return shlex.join(["python", "-c", source])


def until_exists(path):
    return f"until [ -e {path} ]; do sleep 0.02; done"
