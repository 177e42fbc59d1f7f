"""Attach to a task or actor that has stopped at `breakpoint()`."""

import argparse
import time
from typing import Final

import msgspec

from skate.cli import inspecting
from skate.state import listings
from skate.state.reader import Reader
from skate.wire.state_messages import Process, Question, Stop

_POLL_SECONDS: Final = 0.03


def add_flags(parser: argparse.ArgumentParser) -> None:
    inspecting.add_common_flags(parser, formats=False)
    parser.add_argument("--pid", type=int, default=0, help="only this process")


def main(flags: argparse.Namespace) -> int:
    with inspecting.open_reader(flags) as reader:
        stops = _stops(reader, Question("debug", flags.pid), "")
        if not stops:
            print("Nothing is at a breakpoint.")
            return 1
        try:
            node, pid, stop = stops[_choose(stops)]
            _converse(reader, node, Question("debug", pid, about=stop.thread))
        except EOFError:
            print("\nDetached. It stays stopped until somebody attaches and continues.")
    return 0


def _stops(reader: Reader, question: Question, node_id: str) -> list[tuple[str, int, Stop]]:
    busy = [Stop(question.about, "", "", at_prompt=False)] * bool(question.about)
    return [
        (node.id, process.pid, stop)
        for node, processes in listings.responses(reader, list[Process], question, [], node_id)
        for process in processes
        for stop in (
            msgspec.msgpack.decode(process.finding, type=list[Stop]) if process.finding else busy
        )
    ]


def _choose(stops: list[tuple[str, int, Stop]]) -> int:
    for index, (_, pid, stop) in enumerate(stops):
        inspecting.print_text(f"{index}: pid {pid}, {stop.place}")
    choices = [str(index) for index in range(len(stops))]
    answer = "0" if len(stops) == 1 else ""
    while answer not in choices:
        answer = input("Attach to which? ").strip()
    return int(answer)


def _converse(reader: Reader, node: str, question: Question) -> None:
    shown = ""
    while found := _stops(reader, question, node):
        stop, question.text = found[0][2], ""
        shown += stop.output
        if stop.at_prompt:
            # The prompt is the last line, unless an earlier attachment has taken it.
            before, newline, prompt = shown.rpartition("\n")
            inspecting.print_text(before, end=newline)
            shown, question.text = "", input(prompt or "(Pdb) ") + "\n"
        else:
            time.sleep(_POLL_SECONDS)
    inspecting.print_text(shown, end="")
