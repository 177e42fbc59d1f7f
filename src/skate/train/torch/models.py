"""Puts a model on its worker's device, and keeps its copies in step."""

import os
import random
import sys
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from skate.train import session


def get_devices() -> list[torch.device]:
    """Return this worker's own GPUs, or else the CPU. Those of its neighbours are visible too."""
    indices = session.require("torch.get_device").context.rank.cuda_indices
    if not indices or not torch.cuda.is_available():
        return [torch.device("cpu")]
    return [torch.device("cuda", index) for index in indices]


def get_device() -> torch.device:
    return get_devices()[0]


def prepare_model(
    model: torch.nn.Module,
    move_to_device: bool | torch.device = True,
    parallel_strategy: str | None = "ddp",
    parallel_strategy_kwargs: dict[str, Any] | None = None,
) -> torch.nn.Module:
    """Return the model to train. With several workers it is wrapped, and in `.module`."""
    if parallel_strategy not in ("ddp", "fsdp", None):
        raise ValueError(f"parallel_strategy is {parallel_strategy!r}; use 'ddp', 'fsdp' or None")
    world_size = session.require("torch.prepare_model").context.get_world_size()
    device = move_to_device if isinstance(move_to_device, torch.device) else get_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if move_to_device:
        model = model.to(device)
    if not parallel_strategy or world_size == 1:
        return model
    options = parallel_strategy_kwargs or {}
    if parallel_strategy == "fsdp":
        if device.type != "cuda":
            raise RuntimeError("FSDP needs GPUs; set use_gpu=True in the ScalingConfig")
        from torch.distributed.fsdp import FullyShardedDataParallel

        return FullyShardedDataParallel(model, **options)
    if device.type == "cuda":
        options = {"device_ids": [device], "output_device": device, **options}
    return DistributedDataParallel(model, **options)


def enable_reproducibility(seed: int = 0) -> None:
    """Seed torch, NumPy and `random`, and allow only deterministic algorithms."""
    torch.manual_seed(seed)
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):  # Torch imports it if it is installed.
        numpy.random.seed(seed)
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
