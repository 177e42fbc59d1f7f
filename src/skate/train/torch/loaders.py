"""Gives each worker its share of a data loader's samples, on its device."""

import copy
from collections.abc import Iterator, MutableMapping
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from skate.train import session
from skate.train.torch.models import get_device


def prepare_data_loader(
    data_loader: DataLoader[Any],
    add_dist_sampler: bool = True,
    move_to_device: bool = True,
    auto_transfer: bool = True,
) -> DataLoader[Any]:
    """The batch size stays that of one worker. An `IterableDataset` must split itself."""
    rank = session.require("torch.prepare_data_loader").context.rank
    loader = data_loader
    is_split = isinstance(loader.sampler, DistributedSampler)
    is_stream = isinstance(loader.dataset, IterableDataset)
    if add_dist_sampler and rank.world_size > 1 and not is_split and not is_stream:
        loader = split(loader, rank.world_size, rank.world_rank)
    if move_to_device and (device := get_device()).type != "cpu":
        loader = on_device(loader, device, auto_transfer)
    return loader


def split(loader: DataLoader[Any], world_size: int, rank: int) -> DataLoader[Any]:
    if loader.batch_sampler is not None and loader.batch_size is None:
        raise ValueError(
            "A DataLoader with a batch_sampler cannot be split between workers. "
            "Split it in that sampler, and pass add_dist_sampler=False"
        )
    given: Any = loader.sampler
    is_shuffle = type(given) is RandomSampler and not given.replacement
    sampler: DistributedSampler[int]
    if (is_shuffle or type(given) is SequentialSampler) and len(given) == len(given.data_source):
        sampler = DistributedSampler(given.data_source, world_size, rank, shuffle=is_shuffle)
    else:
        sampler = _ShareOfSampler(given, world_size, rank, shuffle=False)
    # A copy keeps every other setting, and the class. Loaders forbid setting these two.
    loader = copy.copy(loader)
    batches = loader.batch_size and BatchSampler(sampler, loader.batch_size, loader.drop_last)
    vars(loader).update(sampler=sampler, batch_sampler=batches, _iterator=None)
    return loader


class _ShareOfSampler(DistributedSampler[int]):
    """Every worker draws the same indices from the user's sampler, and takes its share of them."""

    def __iter__(self) -> Iterator[int]:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed + self.epoch)
            drawn = list(self.dataset)  # type: ignore[call-overload]
        self.epoch += 1
        return (drawn[position] for position in super().__iter__())


def on_device(loader: DataLoader[Any], device: torch.device, overlap: bool) -> DataLoader[Any]:
    class OnDevice(type(loader)):  # type: ignore[misc]
        def __iter__(self) -> Iterator[Any]:
            return (_moved(batch, device, overlap) for batch in super().__iter__())

    moving = copy.copy(loader)
    moving.__class__ = OnDevice
    return moving


def _moved(value: Any, device: torch.device, overlap: bool) -> Any:
    if isinstance(value, torch.Tensor | PackedSequence):
        return value.to(device, non_blocking=overlap)  # type: ignore[arg-type]
    if isinstance(value, MutableMapping):
        moved = copy.copy(value)
        moved.update({key: _moved(item, device, overlap) for key, item in value.items()})
        return moved
    if isinstance(value, list | tuple):
        items = [_moved(item, device, overlap) for item in value]
        return getattr(type(value), "_make", type(value))(items)
    return value
