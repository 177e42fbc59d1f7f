"""The autoscaler's process. Ending it leaves the machines running, for the next to adopt."""

import argparse
import logging
import os
import signal
import sys
import threading

from skate import system
from skate.autoscaler.loop import Autoscaler
from skate.exceptions import RayError


def main() -> None:
    parser = argparse.ArgumentParser("python -m skate.autoscaler", description=__doc__)
    parser.add_argument("--address", required=True, metavar="HOST:PORT", help="the head's")
    parser.add_argument("--config", required=True, metavar="FILE", help="the cluster's YAML")
    parser.add_argument("--parent-pid", type=int, metavar="PID", help="end when this process does")
    flags = parser.parse_args()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("skate").setLevel(logging.INFO)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    for name in ("RAY_OVERRIDE_RESOURCES", "RAY_OVERRIDE_LABELS"):
        os.environ.pop(name, None)  # They are the head's, and new nodes must not inherit them.
    try:
        if flags.parent_pid:
            watch = system.watch_exit(flags.parent_pid)
            threading.Thread(target=_end_after, args=(watch,), daemon=True).start()
        Autoscaler(flags.address, flags.config).run()
    except (OSError, ValueError, ImportError, RayError) as error:
        print(f"The autoscaler cannot run: {error}", file=sys.stderr, flush=True)
    os._exit(1)  # Without waiting for the provider's calls.


def _end_after(watch: int) -> None:
    system.await_readable(watch, None)
    os._exit(1)


if __name__ == "__main__":
    main()
