"""Train PPO on CartPole, save it, and play an episode with the saved module."""

import tempfile

import gymnasium as gym
import torch

from skate.rllib.algorithms.ppo import PPOConfig
from skate.rllib.core.rl_module import RLModule

algorithm = (
    PPOConfig()
    .environment("CartPole-v1")
    .env_runners(num_env_runners=0, num_envs_per_env_runner=8)
    .training(lr=1e-3, train_batch_size_per_learner=2048, minibatch_size=256, num_epochs=10)
    .training(lambda_=0.95, vf_clip_param=float("inf"))
    .rl_module(model_config={"fcnet_hiddens": [64, 64]})
    .reporting(metrics_num_episodes_for_smoothing=20)
    .debugging(seed=0)
    .build_algo()
)
for _ in range(100):
    result = algorithm.train()
    mean_return = result["env_runners"]["episode_return_mean"]
    print(f"{result['num_env_steps_sampled_lifetime']:6} steps: mean return {mean_return:.0f}")
    if mean_return >= 450:
        break

with tempfile.TemporaryDirectory() as folder:
    module = RLModule.from_checkpoint(algorithm.save_to_path(folder))
algorithm.stop()

env = gym.make("CartPole-v1")
obs, _ = env.reset(seed=0)
total, done = 0.0, False
while not done:
    logits = module.forward_inference({"obs": torch.from_numpy(obs[None])})["action_dist_inputs"]
    obs, reward, terminated, truncated, _ = env.step(logits.argmax().item())
    total, done = total + reward, terminated or truncated
print(f"the saved policy scored {total:.0f}")
