"""Reads YAML and JSON that people type into typed structures, and names a mistake by its key."""

import os
from typing import Any, TypeVar

import msgspec

from skate.extras import import_from_extra

T = TypeVar("T")

MAX_FILE_BYTES = 4 * 2**20


def read_yaml(path: str | os.PathLike[str], kind: type[T]) -> T:
    yaml = import_from_extra("yaml", "default")
    with open(path, "rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
    try:
        data = yaml.safe_load(content)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from None
    return convert({} if data is None else data, kind, str(path))


def parse_json(text: str | bytes, kind: type[T], what: str) -> T:
    try:
        data = msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ValueError(f"{what} is not valid JSON: {error}") from None
    return convert(data, kind, what)


def convert(data: Any, kind: type[T], what: str, strict: bool = True) -> T:
    """Unless it is `strict`, take a number in quotes, or YAML's `1e9`, which is text too."""
    try:
        return msgspec.convert(data, kind, strict=strict)
    except msgspec.ValidationError as error:
        raise ValueError(f"{what}: {error}") from None
