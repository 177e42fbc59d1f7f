"""Show the log of an actor, a task, a job or a worker, or list and show a node's files."""

import argparse
import fnmatch
from collections.abc import Iterable

from skate.cli import inspecting
from skate.state import logs
from skate.state.reader import Reader

_KINDS = ("cluster", "actor", "task", "job", "worker")


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("kind", nargs="?", default="cluster", help=f"{', '.join(_KINDS)}, or a file's name")
    add("subject", nargs="?", help="an id, a pid, or a pattern for the names of files")
    add("--id", "--pid", "-a", "-t", dest="named", help="the same as the argument")
    add("--node-id", "-id", help="default: the head")
    add("--node-ip", "-ip")
    add("--err", action="store_true", help="a process's standard error, in place of its output")
    add("-f", "--follow", action="store_true")
    add("--tail", type=int, default=1000, help="how many last lines; -1 for all (default: 1000)")
    inspecting.add_common_flags(parser, formats=False)


def main(flags: argparse.Namespace) -> int:
    kind, subject = flags.kind, flags.named or flags.subject
    if kind not in _KINDS:
        kind, subject = "cluster", kind
    if kind != "cluster" and not subject:
        raise argparse.ArgumentTypeError(f"give the {kind}'s {'pid' if kind == 'worker' else 'id'}")
    with inspecting.open_reader(flags) as reader:
        texts: Iterable[str] = ()
        if kind == "job":
            texts = logs.stream_of_job(reader, subject, flags.tail, flags.follow)
        elif log := _choose(reader, kind, subject, flags):
            texts = logs.stream(reader, log, flags.tail, flags.follow)
        for text in texts:
            inspecting.print_text(text, end="")
    return 0


def _choose(reader: Reader, kind: str, subject: str, flags: argparse.Namespace) -> logs.Log | None:
    stream = "err" if flags.err else "out"
    if kind in ("actor", "task"):
        return logs.locate(reader, f"{kind}s", subject, stream)
    node = logs.choose_node(reader, flags.node_id, flags.node_ip)
    if kind == "worker":
        if not subject.isdecimal():
            raise argparse.ArgumentTypeError(f"{subject!r} is not a pid")
        return logs.of_process(node, int(subject), stream)
    names = fnmatch.filter(logs.names(reader, node), subject or "*")
    if subject and len(names) <= 1:
        return logs.Log(node, names[0] if names else subject)
    inspecting.print_text("\n".join(names) or "There are no logs yet.")
    return None
