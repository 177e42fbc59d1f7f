"""Reads pip's requirements files, on the driver and again on the node that installs them."""

import os
import re
from collections.abc import Iterable

_INCLUDE = re.compile(r"(-r|-c|--requirement|--constraint)[ =]*(\S.*)")
_COMMENT = re.compile(r"(^|\s)#.*")


def expand(
    lines: Iterable[str], folder: str, including: tuple[str, ...] = ()
) -> tuple[list[str], list[str]]:
    """Return the requirements and the constraints, with those of the files that lines name.

    A name that is a URL, or has a variable in it, is left as it is.
    """
    requirements: list[str] = []
    constraints: list[str] = []
    text = "\n".join(_COMMENT.sub("", line).rstrip() for line in lines).replace("\\\n", " ")
    for line in filter(None, map(str.strip, text.splitlines())):
        included = _INCLUDE.fullmatch(line)
        if not included or "$" in line or "://" in line:
            requirements.append(line)
            continue
        theirs, more = read(os.path.join(folder, included[2]), including)
        (requirements if "r" in included[1][:3] else constraints).extend(theirs)
        constraints += more
    return requirements, constraints


def read(path: str, including: tuple[str, ...] = ()) -> tuple[list[str], list[str]]:
    path = os.path.abspath(path)
    if path in including:
        raise ValueError(f"The requirements file {path} includes itself")
    try:
        with open(path, encoding="utf-8-sig") as file:
            lines = file.read().splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise ValueError(f"Cannot read the requirements file {path} as UTF-8: {error}") from None
    return expand(lines, os.path.dirname(path), (*including, path))
