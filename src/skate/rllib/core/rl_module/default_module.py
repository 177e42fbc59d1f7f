"""The module that is used unless a program brings its own: a perceptron, or a CNN for images."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from skate.rllib.core.columns import Columns
from skate.rllib.core.rl_module.apis import ValueFunctionAPI
from skate.rllib.core.rl_module.default_model_config import DefaultModelConfig
from skate.rllib.core.rl_module.layers import FlattenImage, Stack, Tanh
from skate.rllib.core.rl_module.rl_module import RLModule, Tensors

_ACTIVATIONS: dict[str, type[nn.Module]] = {
    "tanh": Tanh,
    "relu": nn.ReLU,
    "elu": nn.ELU,
    "silu": nn.SiLU,
    "swish": nn.SiLU,
    "linear": nn.Identity,
}
# RLlib's, by the image's height and width.
_DEFAULT_FILTERS = {
    (96, 96): [(16, 8, 4), (32, 4, 2), (256, 11, 2)],
    (84, 84): [(16, 8, 4), (32, 4, 2), (256, 11, 1)],
    (64, 64): [(16, 4, 2), (32, 4, 2), (64, 4, 2), (128, 4, 2)],
    (42, 42): [(16, 4, 2), (32, 4, 2), (256, 11, 1)],
    (10, 10): [(16, 5, 2), (32, 5, 2)],
}


class DefaultModule(RLModule, ValueFunctionAPI):
    def setup(self) -> None:
        self._config = config = _read(self.model_config)
        space = self.observation_space
        self._one_hot = space if isinstance(space, gym.spaces.Discrete) else None
        self._image = is_image(space)
        self._continuous = isinstance(self.action_space, gym.spaces.Box)

        self.encoder, width = self._make_encoder()
        self.critic_encoder = None if config.vf_share_layers else self._make_encoder()[0]
        outputs = self.action_dist_cls.input_size(self.action_space)
        self.log_std = None
        if config.free_log_std:
            if not self._continuous:
                raise ValueError("free_log_std needs a Box action space")
            outputs //= 2
            self.log_std = nn.Parameter(torch.zeros(outputs))
        self.pi = self._make_head(width, outputs)
        self.vf = self._make_head(width, 1)

    def _forward(self, batch: Tensors, **kwargs: Any) -> Tensors:
        features = self.encoder.forward(self._prepare(batch[Columns.OBS]))
        return {Columns.ACTION_DIST_INPUTS: self._dist_inputs(features)}

    def _forward_train(self, batch: Tensors, **kwargs: Any) -> Tensors:
        obs = self._prepare(batch[Columns.OBS])
        features = self.encoder.forward(obs)
        critic = self.critic_encoder
        return {
            Columns.ACTION_DIST_INPUTS: self._dist_inputs(features),
            Columns.EMBEDDINGS: features if critic is None else critic.forward(obs),
        }

    def compute_values(self, batch: Tensors, embeddings: Any = None) -> Tensor:
        if embeddings is None:
            encoder = self.encoder if self.critic_encoder is None else self.critic_encoder
            embeddings = encoder.forward(self._prepare(batch[Columns.OBS]))
        return self.vf.forward(embeddings).squeeze(-1)

    def _prepare(self, obs: Tensor) -> Tensor:
        if (space := self._one_hot) is not None:
            return nn.functional.one_hot(obs.long() - int(space.start), int(space.n)).float()
        if self._image:
            # Only a view: channels stay last in memory, where convolutions are quickest.
            obs = obs.permute(0, 3, 1, 2)
            return obs / 255 if self.observation_space.dtype == np.uint8 else obs.float()
        return (obs if obs.ndim == 2 else obs.reshape(len(obs), -1)).float()

    def _dist_inputs(self, features: Tensor) -> Tensor:
        outputs = self.pi.forward(features)
        if not self._continuous:
            return outputs
        if self.log_std is None:
            mean, log_std = outputs.chunk(2, -1)
        else:
            mean, log_std = outputs, self.log_std.expand_as(outputs)
        limit = self._config.log_std_clip_param
        return torch.cat([mean, log_std.clamp(-limit, limit)], -1)

    def _make_encoder(self) -> tuple[Stack, int]:
        if self._image:
            return self._make_convolutions()
        layers, width = self._hidden_layers("fcnet", gym.spaces.flatdim(self.observation_space))
        return Stack(*layers), width

    def _make_head(self, inputs: int, outputs: int) -> Stack:
        layers, width = self._hidden_layers("head_fcnet", inputs)
        return Stack(*layers, self._initialized("head_fcnet", nn.Linear(width, outputs)))

    def _hidden_layers(self, part: str, width: int) -> tuple[list[nn.Module], int]:
        layers: list[nn.Module] = []
        for size in getattr(self._config, f"{part}_hiddens"):
            layers.append(self._initialized(part, nn.Linear(width, size)))
            if getattr(self._config, f"{part}_use_layernorm"):
                layers.append(nn.LayerNorm(size, eps=1e-3))
            layers.append(self._activation(part))
            width = size
        return layers, width

    def _make_convolutions(self) -> tuple[Stack, int]:
        *size, channels = shape = self.observation_space.shape or ()
        filters = self._config.conv_filters or _DEFAULT_FILTERS.get((size[0], size[1]))
        if filters is None:
            raise ValueError(
                f"there are no default filters for images of (height, width, channels) = {shape}; "
                "set conv_filters in model_config, such as [[16, 4, 2], [32, 4, 2]]"
            )
        layers: list[nn.Module] = []
        for outputs, kernel, stride, *padding in filters:
            kernel, stride = _pair(kernel), _pair(stride)
            if padding not in ([], ["same"], ["valid"]):
                raise ValueError(f"a filter's padding is {padding[0]!r}; use 'same' or 'valid'")
            if padding != ["valid"]:
                rows, columns = map(_same_padding, size, kernel, stride)
                layers.append(nn.ZeroPad2d((*columns, *rows)))
                size = [size[0] + sum(rows), size[1] + sum(columns)]
            size = [(n - k) // s + 1 for n, k, s in zip(size, kernel, stride, strict=True)]
            if min(size) < 1:
                raise ValueError(f"conv_filters leave nothing of an image of shape {shape}")
            convolution = self._initialized("conv", nn.Conv2d(channels, outputs, kernel, stride))
            layers += [convolution, self._activation("conv")]
            channels = outputs
        return Stack(*layers, FlattenImage()), math.prod(size) * channels

    def _activation(self, part: str) -> nn.Module:
        name = getattr(self._config, f"{part}_activation") or "linear"
        if name not in _ACTIVATIONS:
            raise ValueError(f"{part}_activation is {name!r}; use one of {list(_ACTIVATIONS)}")
        return _ACTIVATIONS[name]()

    def _initialized(self, part: str, layer: nn.Linear | nn.Conv2d) -> nn.Module:
        for kind, tensor in (("kernel", layer.weight), ("bias", layer.bias)):
            setting = f"{part}_{kind}_initializer"
            if initializer := getattr(self._config, setting):
                fill = initializer if callable(initializer) else getattr(nn.init, initializer)
                fill(tensor, **getattr(self._config, f"{setting}_kwargs") or {})
        return layer


def is_image(space: gym.Space[Any]) -> bool:
    return len(space.shape or ()) == 3


def _read(model_config: dict[str, Any]) -> DefaultModelConfig:
    for name, value in model_config.items():
        if name not in DefaultModelConfig.__annotations__ or (name == "use_lstm" and value):
            raise NotImplementedError(f"skate.rllib does not support {name} in model_config")
    return DefaultModelConfig(**model_config)


def _pair(value: Any) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[1])


def _same_padding(size: int, kernel: int, stride: int) -> tuple[int, int]:
    total = (math.ceil(size / stride) - 1) * stride + kernel - size
    return total // 2, total - total // 2
