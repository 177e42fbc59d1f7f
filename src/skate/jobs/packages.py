"""Packages that clients upload ahead of a job.

Control keeps a package while a job or actor uses it. Until then a pin does, for ten minutes.
"""

import re
import time
from collections.abc import Container
from typing import Final

from skate.state.reader import Reader
from skate.wire.control_messages import Keys, KeyValue, KvDelete, KvGet, KvList, KvPut
from skate.wire.records import PACKAGE_PINS, PACKAGES

_PINNED_SECONDS: Final = 600
_NAME: Final = r"\w[\w.+!-]{0,240}\.(zip|whl|tar\.gz|tgz|tar\.xz)"


def uri_of(name: str) -> str:
    if not re.fullmatch(_NAME, name, re.ASCII):
        raise ValueError(
            f"{name!r} is no package's name: use letters, digits and ._+!-, "
            "and end it in .zip, .whl, .tar.gz, .tgz or .tar.xz"
        )
    return f"gcs://{name}"


def pin(reader: Reader, uri: str) -> bool:
    """Keep a package for a while longer, and say whether the cluster has it."""
    until = b"%d" % (time.time() + _PINNED_SECONDS)
    reader.ask(Keys, KvPut, PACKAGE_PINS, uri.encode(), until, True)
    return bool(reader.ask(Keys, KvList, PACKAGES, uri.encode(), False).keys)


def store(reader: Reader, uri: str, content: bytes) -> None:
    pin(reader, uri)
    reader.ask(Keys, KvPut, PACKAGES, uri.encode(), content, True)


def remove_old_pins(reader: Reader, in_use: Container[str | None]) -> None:
    """A pin that is in use stays, since its removal is what has control look at the package."""
    for uri in reader.ask(Keys, KvList, PACKAGE_PINS, b"", True).keys:
        until = int(reader.ask(KeyValue, KvGet, PACKAGE_PINS, uri).value or 0)
        if until < time.time() and uri.decode() not in in_use:
            reader.ask(Keys, KvDelete, PACKAGE_PINS, uri, False)
