"""TensorBoard's event files: scalars, and the parameters for its HParams view.

The few messages are encoded here because every library that writes them imports PyTorch or
TensorFlow if it can, and starts a thread for each file. Field numbers are those of TensorBoard's
event.proto, summary.proto and hparams/plugin_data.proto.
"""

import functools
import math
import struct
from collections.abc import Iterable, Mapping
from typing import Any

from skate.extras import import_from_extra

_FLOAT, _DOUBLE = struct.Struct("<f").pack, struct.Struct("<d").pack
_LENGTH, _CHECKSUM = struct.Struct("<Q").pack, struct.Struct("<I").pack


def file_name(created_at: float) -> str:
    return f"events.out.tfevents.{int(created_at)}.skate"


def header(now: float, parameters: Mapping[str, Any]) -> bytes:
    entries = b"".join(
        _field(1, _field(1, _text(name)) + _field(2, _any_value(value)))
        for name, value in parameters.items()
    )
    plugin = _field(1, b"hparams") + _field(2, _field(3, entries))
    value = _field(1, b"_hparams_/session_start_info") + _field(9, _field(1, plugin))
    return _event(now, 0, _field(3, b"brain.Event:2")) + _event(now, 0, _field(5, _field(1, value)))


def scalars(now: float, step: int, values: Iterable[tuple[str, float]]) -> bytes:
    parts = []
    for name, value in values:
        try:
            parts.append(_scalar_prefix(name) + _FLOAT(value))
        except (OverflowError, struct.error):
            parts.append(_scalar_prefix(name) + _FLOAT(math.inf if value > 0 else -math.inf))
    return _event(now, step, _field(5, b"".join(parts)))


@functools.lru_cache(maxsize=4096)
def _scalar_prefix(name: str) -> bytes:
    return _field(1, _field(1, _text(f"ray/tune/{name}")) + b"\x15" + bytes(4))[:-4]


def _any_value(value: Any) -> bytes:
    if isinstance(value, bool):
        return bytes((0x20, value))
    if isinstance(value, int | float) and abs(value) < 1e300:
        return b"\x11" + _DOUBLE(value)
    return _field(3, _text(str(value)))


def _event(now: float, step: int, body: bytes) -> bytes:
    message = b"\x09" + _DOUBLE(now) + b"\x10" + _varint(step % 2**64) + body
    return _framed_length(len(message)) + message + _checksum(message)


@functools.lru_cache(maxsize=256)
def _framed_length(length: int) -> bytes:
    return _LENGTH(length) + _checksum(_LENGTH(length))


def _checksum(data: bytes) -> bytes:
    crc = _crc32c()(data)
    return _CHECKSUM(((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


@functools.cache
def _crc32c() -> Any:
    return import_from_extra("google_crc32c", "tune").value


def _field(number: int, content: bytes) -> bytes:
    return bytes((number << 3 | 2,)) + _varint(len(content)) + content


def _text(text: str) -> bytes:
    return text.encode(errors="replace")


def _varint(number: int) -> bytes:
    if number < 128:
        return bytes((number,))
    return bytes((number & 127 | 128,)) + _varint(number >> 7)
