"""Write when each task ran as a trace, to open at ui.perfetto.dev or chrome://tracing."""

import argparse
import time

from skate.cli import inspecting
from skate.state.timeline import save, trace


def add_flags(parser: argparse.ArgumentParser) -> None:
    inspecting.add_common_flags(parser, formats=False)
    parser.add_argument("--job-id", help="only this job's tasks")
    parser.add_argument("-o", "--output", help="default: timeline-<date>.json, in this folder")


def main(flags: argparse.Namespace) -> int:
    with inspecting.open_reader(flags) as reader:
        events = trace(reader, flags.job_id)
    path = flags.output or time.strftime("timeline-%Y-%m-%d-%H%M%S.json")
    save(events, path)
    count = sum(event["ph"] == "X" for event in events)
    print(f"Wrote {count} tasks to {path}. Open it at ui.perfetto.dev")
    return 0
