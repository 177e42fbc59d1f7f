"""Messages as a byte stream: each is a four-byte length and that many bytes of MessagePack."""

import functools
import operator
import struct

import msgspec

from skate.wire import messages
from skate.wire.messages import Message
from skate.wire.packets import encode

_LENGTH = struct.Struct("!I")
_KINDS = [
    kind
    for kind in vars(messages).values()
    if isinstance(kind, type) and issubclass(kind, Message) and kind is not Message
]
_decode = msgspec.msgpack.Decoder(functools.reduce(operator.or_, _KINDS)).decode


def frame(message: Message) -> bytes:
    body = encode(message)
    return _LENGTH.pack(len(body)) + body


class FrameDecoder:
    """Takes bytes as they come, however they are split or joined, and gives whole messages."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes | memoryview) -> list[Message]:
        buffer = self._buffer
        buffer += data
        decoded = []
        start = 0
        while (body := start + _LENGTH.size) <= len(buffer):
            end = body + _LENGTH.unpack_from(buffer, start)[0]
            if end > len(buffer):
                break
            decoded.append(_decode(memoryview(buffer)[body:end]))
            start = end
        del buffer[:start]
        return decoded
