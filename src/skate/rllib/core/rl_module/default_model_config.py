"""The shape of the default module."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

Initializer = str | Callable[..., Any] | None
"""A function of `torch.nn.init`, or its name."""


@dataclass
class DefaultModelConfig:
    """An encoder (`fcnet_` for vectors, `conv_` for images), then a head for each output."""

    fcnet_hiddens: Sequence[int] = field(default_factory=lambda: [256, 256])
    fcnet_activation: str = "tanh"
    fcnet_use_layernorm: bool = False
    fcnet_kernel_initializer: Initializer = None
    fcnet_kernel_initializer_kwargs: dict[str, Any] | None = None
    fcnet_bias_initializer: Initializer = None
    fcnet_bias_initializer_kwargs: dict[str, Any] | None = None

    conv_filters: Sequence[Sequence[Any]] | None = None
    """Each is [channels, kernel, stride], and may add "valid" in place of "same" padding."""
    conv_activation: str = "relu"
    conv_kernel_initializer: Initializer = None
    conv_kernel_initializer_kwargs: dict[str, Any] | None = None
    conv_bias_initializer: Initializer = None
    conv_bias_initializer_kwargs: dict[str, Any] | None = None

    head_fcnet_hiddens: Sequence[int] = field(default_factory=list)
    head_fcnet_activation: str = "relu"
    head_fcnet_use_layernorm: bool = False
    head_fcnet_kernel_initializer: Initializer = None
    head_fcnet_kernel_initializer_kwargs: dict[str, Any] | None = None
    head_fcnet_bias_initializer: Initializer = None
    head_fcnet_bias_initializer_kwargs: dict[str, Any] | None = None

    free_log_std: bool = False
    """Learn standard deviations that do not depend on the observation."""
    log_std_clip_param: float = 20.0
    vf_share_layers: bool = True
    use_lstm: bool = False
    """Only false is supported."""
