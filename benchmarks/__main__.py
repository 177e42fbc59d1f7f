"""Run each case on skate and on other runtimes in turn, and print the ratios as Markdown."""

import argparse
import shlex
import sys
from pathlib import Path

from benchmarks.catalog import CASES, ENGINES, program_cases, select
from benchmarks.report import render
from benchmarks.suite import Suite


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--list", action="store_true", help="show the cases and their groups, and run nothing")
    add("--cases", nargs="+", default=["*"], metavar="NAME", help="cases, groups or patterns")
    add("--engines", nargs="+", default=list(ENGINES), choices=ENGINES, help="default: all")
    add("--runs", type=int, default=5, help="runs to take the median of (default: 5)")
    add("--seconds", type=float, default=0.5, help="least time to repeat a case (default: 0.5)")
    add("--timeout", type=float, default=300, help="seconds allowed a process (default: 300)")
    add("--programs", type=Path, metavar="DIR", help="also time Ray programs that print seconds=")
    add(
        "--python",
        nargs="+",
        action="extend",
        default=[],
        metavar="ENGINE=PATH",
        help="an interpreter that has the engine (default: build one)",
    )
    add("--wrapper", type=shlex.split, default=[], metavar="COMMAND", help="prefix for every run")
    return parser


def main() -> int:
    parser = build_parser()
    options = parser.parse_args()
    if options.runs < 1:
        parser.error(f"--runs is {options.runs}; use 1 or more")
    programs = program_cases(options.programs) if options.programs else []
    if options.programs and not programs:
        parser.error(f"{options.programs} holds no Python programs")
    try:
        cases = select([*CASES, *programs], options.cases)
    except ValueError as error:
        parser.error(str(error))
    if options.list:
        for case in cases:
            print(f"{case.group.name:12} {case.name:28} {case.title}")
        return 0

    engines = [engine for engine in ENGINES.values() if engine.name in options.engines]
    pythons = dict(pair.partition("=")[::2] for pair in options.python)
    if unknown := pythons.keys() - ENGINES.keys():
        parser.error(f"--python names the unknown engine {min(unknown)}")
    suite = Suite(cases, engines, pythons, options.wrapper, options.seconds, options.timeout)
    try:
        suite.run(options.runs)
    except KeyboardInterrupt:
        print("interrupted; these are the figures so far", file=sys.stderr)
        suite.failed = True
    print(render(cases, suite.results))
    return int(suite.failed)


if __name__ == "__main__":
    sys.exit(main())
