"""Ids as users see them: byte strings of the lengths that Ray gives them."""

import os
from typing import ClassVar, Self

NUMBER_SIZE = 8


class BaseID:
    __slots__ = ("_binary",)
    _SIZE: ClassVar[int] = 28

    def __init__(self, binary: bytes) -> None:
        if not isinstance(binary, bytes):
            raise TypeError(
                f"{type(self).__name__} is made from bytes, not {type(binary).__name__}"
            )
        if len(binary) != self._SIZE:
            raise ValueError(f"{type(self).__name__} has {self._SIZE} bytes, not {len(binary)}")
        self._binary = binary

    @classmethod
    def of(cls, number: int, session: bytes) -> Self:
        """Spell out one of the runtime's own ids, in a way that no other runtime repeats."""
        return cls((number.to_bytes(NUMBER_SIZE) + session)[: cls._SIZE])

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            return cls.from_hex(text)
        except ValueError:
            raise ValueError(f"{text!r} is not a {cls.__name__}") from None

    @classmethod
    def number_in(cls, text: str, session: bytes) -> int:
        """Undo `of`. For an id of another runtime, return -1, which nothing has."""
        id = cls.parse(text)
        number = int.from_bytes(id.binary()[:NUMBER_SIZE])
        return number if cls.of(number, session) == id else -1

    @classmethod
    def size(cls) -> int:
        return cls._SIZE

    @classmethod
    def nil(cls) -> Self:
        return cls(b"\xff" * cls._SIZE)

    @classmethod
    def from_random(cls) -> Self:
        return cls(os.urandom(cls._SIZE))

    @classmethod
    def from_hex(cls, text: str) -> Self:
        return cls(bytes.fromhex(text))

    @classmethod
    def from_binary(cls, binary: bytes) -> Self:
        return cls(binary)

    def binary(self) -> bytes:
        return self._binary

    def hex(self) -> str:
        return self._binary.hex()

    def is_nil(self) -> bool:
        return self == self.nil()

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other._binary == self._binary

    def __hash__(self) -> int:
        return hash(self._binary)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.hex()})"

    def __reduce__(self) -> tuple[type[Self], tuple[bytes]]:
        return type(self), (self._binary,)


class UniqueID(BaseID):
    pass


class NodeID(UniqueID):
    pass


class WorkerID(UniqueID):
    pass


class FunctionID(UniqueID):
    pass


class ActorClassID(UniqueID):
    pass


class TaskID(BaseID):
    _SIZE = 24


class PlacementGroupID(BaseID):
    _SIZE = 18


class ActorID(BaseID):
    _SIZE = 16


class JobID(BaseID):
    _SIZE = 4

    @classmethod
    def from_int(cls, number: int) -> Self:
        return cls(number.to_bytes(cls._SIZE, "little"))

    def int(self) -> int:
        return int.from_bytes(self._binary, "little")
