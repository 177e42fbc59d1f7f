"""The choices that collective operations take."""

import enum


class Backend(enum.StrEnum):
    NCCL = "NCCL"
    GLOO = "GLOO"

    @classmethod
    def _missing_(cls, value: object) -> "Backend":
        name = str(value).upper().removeprefix("TORCH_")
        if name not in cls.__members__:
            raise ValueError(f"The backend is {value!r}; use 'nccl' or 'gloo'")
        return cls[name]


class ReduceOp(enum.Enum):
    SUM = 0
    PRODUCT = 1
    MIN = 2
    MAX = 3
