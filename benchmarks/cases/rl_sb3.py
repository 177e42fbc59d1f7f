"""Stable-Baselines3's PPO, set to the network, initial weights and loss of rl_rllib.py."""

import statistics

import rl_tasks as task
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn


class StandardizingBuffer(RolloutBuffer):
    """Standardizes advantages over the whole batch, as RLlib does, and not in each minibatch."""

    def compute_returns_and_advantage(self, last_values, dones):
        super().compute_returns_and_advantage(last_values, dones)
        self.advantages = (self.advantages - self.advantages.mean()) / self.advantages.std()


class Convolutions(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        size, _, channels = observation_space.shape
        layers = []
        for outputs, kernel, stride in task.FILTERS:
            layers += [nn.Conv2d(channels, outputs, kernel, stride), nn.ReLU()]
            size, channels = (size - kernel) // stride + 1, outputs
        super().__init__(observation_space, size * size * channels)
        self.layers = nn.Sequential(*layers, nn.Flatten())

    def forward(self, images):
        return self.layers(images.permute(0, 3, 1, 2))


if task.TASK == "images":
    env = task.Catch
    network = {
        "features_extractor_class": Convolutions,
        "net_arch": task.IMAGE_HEAD,
        "activation_fn": nn.ReLU,
    }
else:
    torch.set_num_threads(1)  # Quicker, with so small a network.
    env, network = "CartPole-v1", {"net_arch": task.HIDDENS}

model = PPO(
    "MlpPolicy",
    make_vec_env(env, n_envs=task.ENVS, seed=task.SEED),
    n_steps=task.BATCH // task.ENVS,
    batch_size=task.MINIBATCH,
    n_epochs=task.EPOCHS,
    learning_rate=task.LR,
    gamma=task.GAMMA,
    gae_lambda=task.LAMBDA,
    clip_range=task.CLIP,
    vf_coef=task.VF_COEFF,
    max_grad_norm=task.GRAD_CLIP,
    normalize_advantage=False,
    rollout_buffer_class=StandardizingBuffer,
    policy_kwargs={**network, "ortho_init": False, "optimizer_kwargs": {"eps": 1e-8}},
    stats_window_size=task.WINDOW,
    seed=task.SEED,
    device="cpu",
)


def iterate():
    model.learn(task.BATCH, reset_num_timesteps=False)
    return model.num_timesteps, statistics.mean(episode["r"] for episode in model.ep_info_buffer)


task.measure("sb3", iterate)
