"""CPU and memory of this process and everything it started.

Read straight from /proc, because importing psutil would add to the memory being measured.
"""

import contextlib
import os
import time
from collections import defaultdict
from pathlib import Path

PR_SET_CHILD_SUBREAPER = 36
TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")


def adopt_orphans():
    """Keep a daemon that detaches itself inside the tree, where it is counted."""
    import ctypes

    assert ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0


def cpu_seconds_by_pid():
    children, ticks = defaultdict(list), {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            # The command name comes first, in brackets, and may itself hold spaces.
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            children[int(fields[1])].append(pid)
            ticks[pid] = int(fields[11]) + int(fields[12])
    tree = [os.getpid()]
    for pid in tree:
        tree.extend(children[pid])
    return {pid: ticks[pid] / TICKS_PER_SECOND for pid in tree}


def pss_bytes():
    """Proportional set size: a page that several processes share is counted once."""
    kib = 0
    for pid in cpu_seconds_by_pid():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
            kib += sum(int(line.split()[1]) for line in lines if line.startswith("Pss:"))
    return kib * 1024


def wait_until_quiet(window=0.1, busy_share=0.25, give_up_after=5.0):
    """Let background work end, such as workers starting, so that no case pays for the last."""
    deadline = time.monotonic() + give_up_after
    before = cpu_seconds_by_pid()
    while time.monotonic() < deadline:
        time.sleep(window)
        after = cpu_seconds_by_pid()
        if sum(used - before.get(pid, 0) for pid, used in after.items()) < busy_share * window:
            return
        before = after
