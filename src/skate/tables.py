"""Printed output: aligned columns for people, JSON for programs."""

from collections.abc import Iterable, Sequence

import msgspec


def table(rows: Iterable[Sequence[object]], header: Sequence[str] = (), indent: str = "") -> str:
    lines = [[_cell(value) for value in row] for row in (header, *rows) if row]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(indent + "  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def as_json(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value)).decode()


def _cell(value: object) -> str:
    """A user's name cannot break a row, or send the terminal a command."""
    text = "" if value is None else str(value)
    return text if text.isprintable() else repr(text)[1:-1]
