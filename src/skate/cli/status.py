"""Show a cluster's nodes, what is in use, what is waiting, and what the autoscaler does."""

import argparse
import textwrap
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import msgspec

from skate.autoscaler.records import Report, read_report
from skate.state.finding import find_address
from skate.state.reader import Reader
from skate.state.status import Demand, Node, Status, summarize
from skate.tables import as_json, table
from skate.wire.shapes import IN_BYTES

_DEAD_SHOWN = 10
_DECISIONS_SHOWN = 10
_MACHINES_SHOWN = 20

Sections = dict[str, Sequence[Sequence[str]]]


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--address", metavar="HOST:PORT|URL", help="default: RAY_ADDRESS, or the cluster here")
    add("--format", choices=("text", "json"), default="text")


def main(flags: argparse.Namespace) -> int:
    with Reader(find_address(flags.address, clusters_only=True)) as reader:
        status, report = summarize(reader.address, reader.load()), read_report(reader)
    if flags.format == "json":
        print(as_json({**msgspec.structs.asdict(status), "autoscaler": report}))
    else:
        print(as_text(status, report))
    return 0


def as_text(status: Status, report: Report | None) -> str:
    living = [node for node in status.nodes if node.alive]
    dead = [node for node in status.nodes if not node.alive]
    sections: Sections = {
        f"Nodes ({len(living)} alive, {len(dead)} dead)": [
            (node.id[:12], node.ip, node.name, _condition(node))
            for node in living + dead[-_DEAD_SHOWN:]
        ],
        "Resources (used of total)": [
            (name, f"{_amount(name, usage.used)} of {_amount(name, usage.total)}")
            for name, usage in status.resources.items()
        ],
        "Waiting for room": list(map(_demand_row, status.waiting)),
        "Infeasible (fits on no node)": list(map(_demand_row, status.infeasible)),
        "Pending placement groups": [
            (group.name or group.id, group.strategy, _bundles(group.bundles))
            for group in status.pending_groups
        ],
    }
    if report:
        sections |= _autoscaler_sections(report, time.time())
    tables = (
        f"{title}\n{table(rows or [('none',)], indent='  ')}" for title, rows in sections.items()
    )
    return "\n\n".join([f"Cluster at {status.address}", *tables])


def _autoscaler_sections(report: Report, now: float) -> Sections:
    unsettled = [row for row in report.machines if row.state != "running" or row.note]
    sections: Sections = {
        "Autoscaler problems": [(_one_line(text),) for text in report.warnings(now)],
        f"Autoscaler ({report.provider})": [
            (
                row.name,
                f"{row.running} running, {row.starting} starting",
                f"min {row.min_workers}, max {row.max_workers}",
                f"failing; next try in {max(row.retry_at - now, 0):.0f} s" if row.failure else "",
            )
            for row in report.types
        ],
        "Failed launches": [
            (row.name if index == 0 else "", line)
            for row in report.types
            for index, line in enumerate(row.failure.splitlines())
        ],
        "Machines starting or leaving": [
            (row.name or row.id, row.node_type, row.state, _one_line(row.note))
            for row in unsettled[:_MACHINES_SHOWN]
        ],
        "Asked for by request_resources": [(text,) for text in report.requested],
        "Getting no new node": [(text,) for text in report.unmet],
        "Latest decisions": [
            (time.strftime("%X", time.localtime(each.time)), each.action, _one_line(each.reason))
            for each in report.decisions[-_DECISIONS_SHOWN:]
        ],
    }
    return {title: rows for title, rows in sections.items() if rows}


def _one_line(text: str) -> str:
    return textwrap.shorten(text, 300, placeholder=" ...")


def _condition(node: Node) -> str:
    if not node.alive:
        return f"dead: it {node.death}"
    use = [
        f"{name} {_amount(name, usage.used)}/{_amount(name, usage.total)}"
        for name, usage in node.resources.items()
        if name not in IN_BYTES
    ]
    return ", ".join(use) + (" (head)" if node.head else "")


def _demand_row(demand: Demand) -> tuple[str]:
    text = f"{demand.count} x {_needs(demand.resources)}"
    if demand.label_selectors:
        text += " with the labels " + " or ".join(map(str, demand.label_selectors))
    if demand.placement_group:
        text += f" in the placement group {demand.placement_group}"
    return (text,)


def _bundles(bundles: Iterable[Mapping[str, float]]) -> str:
    return ", ".join(f"{count} x {needs}" for needs, count in Counter(map(_needs, bundles)).items())


def _needs(resources: Mapping[str, float]) -> str:
    return "{" + ", ".join(f"{name}: {_amount(name, n)}" for name, n in resources.items()) + "}"


def _amount(name: str, amount: float) -> str:
    if name not in IN_BYTES or not amount:
        return f"{amount:.12g}"
    return f"{amount / 2**30:.1f} GiB" if amount >= 2**30 else f"{amount / 2**20:.4g} MiB"
