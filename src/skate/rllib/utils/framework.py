"""PyTorch itself: importing it RLlib's way, and how many threads it uses."""

import contextlib
from collections.abc import Iterator
from types import ModuleType

import torch


def try_import_torch(error: bool = False) -> tuple[ModuleType, ModuleType]:
    return torch, torch.nn


@contextlib.contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Limit this thread's operations to `count` threads, and give the program its own back."""
    before = torch.get_num_threads()
    if count >= before:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
