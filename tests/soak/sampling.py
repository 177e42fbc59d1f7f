"""Measures the processes of a cluster, on every machine that it has."""

import contextlib
import os
import socket
from collections import Counter

import psutil

import skate as ray
from skate.api import discovery
from skate.state import reports
from skate.state.reader import Reader, address_here
from skate.util.scheduling_strategies import NodeAffinitySchedulingStrategy

MIB = 2**20


def measure(pids, folders):
    """Return the totals of these processes and all below them, and of these folders."""
    processes, totals = set(), Counter()
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            processes |= {psutil.Process(pid), *psutil.Process(pid).children(recursive=True)}
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            with open(f"/proc/{process.pid}/smaps_rollup") as file:
                # Shared memory is counted as the store, and files can be dropped.
                own = sum(int(line.split()[1]) for line in file if line.startswith("Pss_Anon"))
            use = {"descriptors": process.num_fds(), "threads": process.num_threads()}
            totals.update(use, memory=own / 1024, processes=1)
    for root, _, names in (step for folder in folders for step in os.walk(folder)):
        for name in names:
            with contextlib.suppress(OSError):
                totals["disk"] += os.lstat(os.path.join(root, name)).st_blocks * 512 / MIB
    return totals


class Sampler:
    def __init__(self, folder):
        self._folder = folder
        self._reader = Reader(address_here())
        self._measure_there = ray.remote(num_cpus=0)(measure)

    def sample(self):
        hosts = {}
        for node in self._reader.load().nodes:
            if not node.info.death:
                hosts.setdefault(node.info.hostname, []).append(node.info)
        here = hosts.pop(socket.gethostname(), [])
        daemons = discovery.read_records(discovery.private_folder(None, create=True))
        pids = [record.pid for record in daemons if record.address == self._reader.address]
        pids += [os.getpid(), *(info.pid for info in here)]
        totals = measure(pids, [self._folder, *(info.spill_dir for info in here)])
        for infos in hosts.values():
            there = NodeAffinitySchedulingStrategy(infos[0].id, soft=False)
            job = self._measure_there.options(scheduling_strategy=there)
            with contextlib.suppress(ray.exceptions.RayError):  # The node has just gone.
                totals.update(
                    ray.get(job.remote([i.pid for i in infos], [i.spill_dir for i in infos]))
                )
        store = sum(machine.store_used for machine in reports.machines(self._reader).values())
        return {"disk": 0, **totals, "store": store / MIB}
