"""Training with `torch.distributed`."""

from skate.extras import import_from_extra

import_from_extra("torch", "train")

from skate.train.torch.config import TorchConfig  # noqa: E402
from skate.train.torch.loaders import prepare_data_loader  # noqa: E402
from skate.train.torch.models import (  # noqa: E402
    enable_reproducibility,
    get_device,
    get_devices,
    prepare_model,
)
from skate.train.torch.trainer import TorchTrainer  # noqa: E402

__all__ = [
    "TorchConfig",
    "TorchTrainer",
    "enable_reproducibility",
    "get_device",
    "get_devices",
    "prepare_data_loader",
    "prepare_model",
]
