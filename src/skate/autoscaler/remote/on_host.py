"""What the launcher has a member do, as `python -m skate.autoscaler.remote.on_host FUNCTION`."""

import os
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Final

from skate import system
from skate.api import discovery
from skate.autoscaler.config import ClusterConfig, read_config
from skate.autoscaler.providers import provider_class
from skate.autoscaler.records import read_report
from skate.runtime.launch import read_load
from skate.state.reader import Reader

_POLL_SECONDS: Final = 0.1
_FIRST_REPORT_SECONDS: Final = 30
_QUEUE_SECONDS: Final = 15


def address() -> None:
    print(discovery.find_cluster(None) or "")


def wait() -> None:
    """Return when this member's node has ended."""
    for record in discovery.read_records(discovery.private_folder(None)):
        if record.is_alive():
            system.await_readable(system.watch_exit(record.pid), None)
            with open(record.log, errors="replace") as log:
                print(log.read()[-2000:], end="")


def await_workers() -> None:
    """Return when each type has its `min_workers`, or all that it lacks wait in a queue."""
    types, written = _config().available_node_types, os.path.getmtime(_config_path())
    began = last_move = time.monotonic()
    with Reader(_address()) as reader:
        while not (report := read_report(reader)):
            if time.monotonic() - began > _FIRST_REPORT_SECONDS:
                logs = os.path.join(discovery.private_folder(None), "logs")
                sys.exit(f"The autoscaler has not started; see its log in {logs}")
            time.sleep(_POLL_SECONDS)
        while True:
            report = read_report(reader) or report
            running = Counter({row.name: row.running for row in report.types})
            short = {name for name, spec in types.items() if running[name] < spec.min_workers}
            if not short:
                return
            # An older report tells of what failed under the last file.
            rows = report.types if report.time > written else []
            failures = [row.failure for row in rows if row.name in short and row.failure]
            if problems := report.warnings(time.time()) + failures:
                sys.exit("\n".join(problems))
            coming = [m for m in report.machines if m.node_type in short and m.state != "running"]
            if not coming or any(machine.state != "pending" for machine in coming):
                last_move = time.monotonic()
            elif time.monotonic() - last_move > _QUEUE_SECONDS:
                for machine in coming:
                    print(f"{machine.name} will join later; it is queued: {machine.note}")
                return
            time.sleep(_POLL_SECONDS)


def worker_ips() -> None:
    for node in read_load(_address()).nodes:
        if not (node.info.is_head or node.info.death or node.info.serves_one_driver):
            print(node.info.ip)


def worker_hosts() -> None:
    config = _config()
    if config.provider["type"] == "external":  # Its names for machines need not be hosts'.
        return worker_ips()
    for machine in provider_class(config.provider["type"])(config, "").machines():
        if machine.state == "running":
            print(machine.name)


def release(keep: str = "") -> None:
    """Give back all workers, or with `keep` all but each type's `min_workers`."""
    config = _config()
    provider = provider_class(config.provider["type"])(config, discovery.find_cluster(None) or "")
    kept = Counter({name: spec.min_workers for name, spec in config.available_node_types.items()})
    endings = []
    with ThreadPoolExecutor(32) as pool:
        for machine in provider.machines():
            if keep and machine.state == "running" and kept[machine.node_type]:
                kept[machine.node_type] -= 1
            else:
                endings.append(pool.submit(provider.terminate, machine.id))
    if errors := [str(error) for ending in endings if (error := ending.exception())]:
        sys.exit("\n".join(errors))


def _address() -> str:
    return discovery.find_cluster(None) or sys.exit("The head is not running")


def _config() -> ClusterConfig:
    return read_config(_config_path())


def _config_path() -> str:
    return os.path.join(os.environ["SKATE_FOLDER"], "cluster.yaml")


if __name__ == "__main__":
    try:
        globals()[sys.argv[1]](*sys.argv[2:])
    except (OSError, RuntimeError, ValueError) as error:
        sys.exit(str(error))
