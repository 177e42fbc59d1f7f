"""PPO and IMPALA through RLlib's API, on Ray or on skate."""

import statistics
from collections import deque

import ray
import rl_tasks as task
import torch
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.ppo import PPOConfig

PERCEPTRONS = {"fcnet_hiddens": task.HIDDENS, "vf_share_layers": False}
CONVOLUTIONS = {
    "conv_filters": [[*layer, "valid"] for layer in task.FILTERS],
    "head_fcnet_hiddens": task.IMAGE_HEAD,
    "vf_share_layers": True,
}


def ppo():
    """With the loss that Stable-Baselines3 can also compute: no KL term, no value clipping."""
    return (
        PPOConfig()
        .env_runners(num_env_runners=0)
        .training(
            train_batch_size_per_learner=task.BATCH,
            minibatch_size=task.MINIBATCH,
            num_epochs=task.EPOCHS,
            lambda_=task.LAMBDA,
            clip_param=task.CLIP,
            vf_loss_coeff=task.VF_COEFF,
            vf_clip_param=float("inf"),
            use_kl_loss=False,
            grad_clip=task.GRAD_CLIP,
        )
    )


def impala():
    """One core samples and the other learns. RLlib is quicker without its learner's actor."""
    return (
        IMPALAConfig()
        .env_runners(num_env_runners=1)
        .learners(num_learners=0)
        .training(train_batch_size_per_learner=400, vf_loss_coeff=0.05)
        .reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=4000)
    )


images = task.TASK == "images"
if not images:
    torch.set_num_threads(1)  # Quicker, with so small a network.
ray.init(num_cpus=2, include_dashboard=False, log_to_driver=False)
algorithm = (
    (impala() if task.TASK == "impala" else ppo())
    .environment(task.Catch if images else "CartPole-v1")
    .env_runners(num_envs_per_env_runner=task.ENVS)
    .training(lr=task.LR, gamma=task.GAMMA, entropy_coeff=0.0)
    .rl_module(model_config=CONVOLUTIONS if images else PERCEPTRONS)
    .reporting(metrics_num_episodes_for_smoothing=task.WINDOW)
    .debugging(seed=task.SEED)
    .build_algo()
)
engine = "skate" if ray.__name__ == "skate" else "rllib"
latest = deque(maxlen=task.WINDOW)


def iterate():
    metrics = algorithm.train()["env_runners"]
    mean_return = metrics.get("episode_return_mean", 0)
    if engine == "rllib":
        # Its mean is of this iteration's few episodes, where the others' is of a full window.
        latest.extend([mean_return] * int(metrics.get("num_episodes", 0)))
        mean_return = statistics.fmean(latest or [0])
    return metrics["num_env_steps_sampled_lifetime"], mean_return


task.measure(engine, iterate)
algorithm.stop()
ray.shutdown()
