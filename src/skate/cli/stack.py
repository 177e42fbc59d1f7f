"""Show what every driver and worker is executing now."""

import argparse
import textwrap

from skate.cli import inspecting
from skate.state import logs, reports


def add_flags(parser: argparse.ArgumentParser) -> None:
    inspecting.add_common_flags(parser)
    parser.add_argument("--node-id", help="only on this node")
    parser.add_argument("--pid", type=int, default=0, help="only this process")


def main(flags: argparse.Namespace) -> int:
    with inspecting.open_reader(flags) as reader:
        node = logs.choose_node(reader, flags.node_id, None) if flags.node_id else ""
        stacks = reports.stacks(reader, node, flags.pid)
    if flags.pid and not stacks:
        raise ValueError(f"No driver or worker has the pid {flags.pid}")
    if flags.format in ("json", "yaml"):
        inspecting.print_data(stacks, flags.format)
        return 0
    for stack in stacks:
        if stack.text:
            inspecting.print_text(f"{stack.title}\n{textwrap.indent(stack.text, '  ')}")
    print(f"{sum(not stack.text for stack in stacks)} of {len(stacks)} processes are idle.")
    return 0
