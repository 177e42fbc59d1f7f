"""Run a workload for a given time. It fails on a wrong answer, a stall or an upward trend."""

import argparse
import contextlib
import json
import os
import platform
import random
import shlex
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path

import skate as ray
from skate.api.job_config import SUBMITTED_CONFIG
from skate.cluster_utils import Cluster
from skate.control.tasks import ENDED_KEPT
from skate.util import state, task_table
from skate.wire.build import digest_of

from . import core_workloads, library_workloads
from .plot import plot
from .sampling import Sampler
from .trends import rising

HERE = Path(__file__).parent
WORKLOADS = {
    workload.__name__: workload
    for workload in (*core_workloads.WORKLOADS, *library_workloads.WORKLOADS)
}
# How many of each a planted leak loses over a run. Memory and objects go a MiB at a time.
LEAKS = {"memory": 400, "descriptors": 400, "threads": 200, "objects": 600}


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    add = parser.add_argument
    add("workload", choices=WORKLOADS)
    add("--seconds", type=float, default=300)
    add("--stall-seconds", type=float, default=60, help="the longest that one round may take")
    add("--warm-up-seconds", type=float, default=30, help="before this, growth is no leak")
    add("--seed", type=int, default=0)
    add("--out", type=Path, default=Path("soak-results"), help="folder for the samples and plot")
    add("--cluster", metavar="YAML", help="bring this cluster up, and run on its head")
    add("--address", help="run on this cluster (default: start one on this machine)")
    add("--plant-leak", choices=LEAKS, help="leak this steadily, to see it caught")
    return parser.parse_args()


def run_on_head(options):
    def skate(command, *arguments, check=True):
        line = [sys.executable, "-m", "skate", command, options.cluster, *arguments]
        return subprocess.run(line, check=check).returncode

    remote = f"/tmp/skate-soak-{os.urandom(4).hex()}"
    skate("up", "--yes")
    skate("exec", f"mkdir {remote}")
    skate("rsync-up", f"{HERE}/", f"{remote}/soak/")
    flags = f"--seconds {options.seconds} --stall-seconds {options.stall_seconds}"
    flags += f" --warm-up-seconds {options.warm_up_seconds} --seed {options.seed}"
    flags += " --address auto --out results"
    flags += f" --plant-leak {options.plant_leak}" * bool(options.plant_leak)
    # Workers on other machines import the workloads too.
    job = shlex.quote(json.dumps({"runtime_env": {"py_modules": [f"{remote}/soak"]}}))
    command = (
        f"cd {remote} && {SUBMITTED_CONFIG}={job} skate run -m soak {options.workload} {flags}"
    )
    status = skate("exec", command, check=False)
    skate("rsync-down", f"{remote}/results/", f"{options.out}/", check=False)
    skate("exec", f"rm -r {remote}")
    return status


def leak_one(kind):
    if kind == "threads":
        return threading.Thread(target=threading.Event().wait, daemon=True).start()
    if kind == "descriptors":
        return os.open(os.devnull, os.O_RDONLY)
    block = os.urandom(1024) * 1024
    return ray.put(block) if kind == "objects" else block


def fill_task_table():
    """It is bounded, but a slow workload takes so long to fill it that it would pass for a leak."""
    nothing = ray.remote(lambda: None)
    # Rows stay encoded until a look-up decodes them, and there is room for as many of each sort.
    for is_looked_up in (True, False):
        for _ in range(ENDED_KEPT // 1000):
            ray.get(refs := [nothing.remote() for _ in range(1000)])
        if is_looked_up:
            task_table.get_task(refs[-1].task_id())


class Run:
    def __init__(self, options, cluster, folder):
        self.operations = 0
        self.error = None
        self.progressed_at = time.monotonic()
        self.ending = False
        self._rounds = WORKLOADS[options.workload](random.Random(options.seed), cluster, folder)
        self.thread = threading.Thread(target=self._work, daemon=True)
        self.thread.start()

    def _work(self):
        try:
            with contextlib.closing(self._rounds):
                for operations in self._rounds:
                    self.operations += operations
                    self.progressed_at = time.monotonic()
                    if self.ending:
                        return
        except BaseException:
            self.error = traceback.format_exc()


def watch(run, sampler, options):
    """Sample until the time is up. Return the samples, and what went wrong."""
    start, samples, counted = time.monotonic(), [], 0
    leaked = []
    interval = min(options.seconds / 40, 5)
    while run.thread.is_alive():
        before = time.monotonic()
        run.thread.join(interval)
        now = time.monotonic()
        if now - run.progressed_at > options.stall_seconds:
            return samples, [f"Stalled for {options.stall_seconds:g} s.\n{state.explain()}"]
        if not run.ending:
            while len(leaked) < LEAKS.get(options.plant_leak, 0) * (now - start) / options.seconds:
                leaked.append(leak_one(options.plant_leak))
            rate, counted = (run.operations - counted) / (now - before), run.operations
            samples.append({"seconds": now - start, "throughput": rate, **sampler.sample()})
        run.ending = now - start > options.seconds
    warm = [sample for sample in samples if sample["seconds"] > options.warm_up_seconds]
    return samples, [run.error] if run.error else rising(warm)


def main():
    options = parse()
    if options.cluster:
        return run_on_head(options)
    options.out.mkdir(parents=True, exist_ok=True)
    cluster = None
    if not options.address:
        cluster = Cluster(initialize_head=True, head_node_args=core_workloads.NODE)
        cluster.add_node(**core_workloads.NODE)
    ray.init(options.address or cluster.address)
    if options.seconds > options.warm_up_seconds > 0:
        fill_task_table()
    with tempfile.TemporaryDirectory() as folder:
        run = Run(options, cluster, Path(folder))
        samples, failures = watch(run, Sampler(folder), options)
    build = digest_of(os.path.dirname(ray.__file__))
    title = f"{options.workload}, build {build}, Python {platform.python_version()}"
    record = {"run": title, "seed": options.seed, "operations": run.operations}
    record |= {"failures": failures, "samples": samples}
    (options.out / f"{options.workload}.json").write_text(json.dumps(record))
    plot(samples, title, options.out / f"{options.workload}.png")
    print(f"{title}: {run.operations:,} checked operations in {options.seconds:g} s")
    print("\n".join(failures) or "passed")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
