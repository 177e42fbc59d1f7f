"""What the commands that look inside a cluster share."""

import argparse
import re
import sys
from collections.abc import Sequence
from typing import Any

import msgspec

from skate.cli.commands import seconds
from skate.extras import import_from_extra
from skate.state.finding import find_address
from skate.state.reader import Reader
from skate.state.rows import ROWS
from skate.tables import as_json, table

# A node's id is long, and its start tells it apart.
_SHORT_NODE_ID = 12


def add_common_flags(parser: argparse.ArgumentParser, formats: bool = True) -> None:
    add = parser.add_argument
    add(
        "--address",
        metavar="HOST:PORT|URL",
        help="default: RAY_ADDRESS, this machine's cluster, or a running program",
    )
    add("--timeout", type=seconds, default=30.0, metavar="SECONDS")
    if formats:
        add("--format", choices=("default", "table", "json", "yaml"), default="default")


def add_resource(parser: argparse.ArgumentParser, choices: Sequence[str] = tuple(ROWS)) -> None:
    def resource(text: str) -> str:
        return text.replace("-", "_").removesuffix("s") + "s"

    parser.add_argument("resource", type=resource, choices=choices)


def open_reader(flags: argparse.Namespace) -> Reader:
    return Reader(find_address(flags.address), flags.timeout)


def parse_filter(text: str) -> tuple[str, str, str]:
    if not (match := re.fullmatch(r"([^=!]+)(!?=)(.+)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE or KEY!=VALUE")
    return match[1], match[2], match[3]


def print_data(value: object, format: str) -> None:
    if format == "json":
        print(as_json(value))
    elif format == "yaml":
        yaml = import_from_extra("yaml", "default")
        print(yaml.safe_dump(msgspec.json.decode(as_json(value)), sort_keys=False), end="")
    else:
        print("\n\n".join(map(_record, value if isinstance(value, list) else [value])))


def rows_table(rows: Sequence[Any], keys: Sequence[str], header: bool = True) -> str:
    def cell(row: Any, key: str) -> object:
        value = row[key]
        if key.startswith("resources_"):
            return " ".join(f"{k}={n:.12g}" for k, n in value.items() if not k.startswith("node:"))
        return value[:_SHORT_NODE_ID] if value and key == "node_id" != keys[0] else value

    cells = ([cell(row, key) for key in keys] for row in rows)
    return table(cells, [key.upper() for key in keys] * header)


def print_text(text: str, end: str = "\n") -> None:
    """Print what users' programs wrote, without letting it command the terminal."""
    plain = re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]", lambda m: repr(m[0])[1:-1], text)
    print(plain, end=end, flush=True)


def warn_of_silence(silent: Sequence[str]) -> None:
    if silent:
        print(f"This is not all: no response from {', '.join(silent)}.", file=sys.stderr)


def _record(row: Any) -> str:
    lines = []
    for key, value in row.asdict().items():
        first, *rest = str("" if value is None else value).splitlines() or [""]
        lines += [(key, first), *(("", line) for line in rest)]
    return table(lines)
