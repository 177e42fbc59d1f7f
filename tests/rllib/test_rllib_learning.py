"""The standard tasks are learned, from several seeds, within a budget of steps."""

import math

import pytest
from rl_support import CONFIGS

# The budgets are in steps. The time limit is only for a hang, also on a crowded machine.
pytestmark = [pytest.mark.usefixtures("runtime"), pytest.mark.timeout(600)]


def best_return(algorithm, target, most_steps):
    best = -math.inf
    while (result := algorithm.train())["num_env_steps_sampled_lifetime"] <= most_steps:
        sampled = result["env_runners"]
        if sampled["num_episodes_lifetime"] >= 20:
            best = max(best, sampled["episode_return_mean"])
        if best >= target:
            break
    print(f"a return of {best:.0f} after {result['num_env_steps_sampled_lifetime']} steps")
    return best


def configure(name, env, seed):
    config = (
        CONFIGS[name]()
        .environment(env)
        .env_runners(num_env_runners=1, num_envs_per_env_runner=8)
        .training(lr=1e-3, entropy_coeff=0)
        .rl_module(model_config={"fcnet_hiddens": [64, 64], "vf_share_layers": False})
        .reporting(metrics_num_episodes_for_smoothing=20, min_time_s_per_iteration=0)
        .debugging(seed=seed)
    )
    if name == "PPO":
        config.training(train_batch_size=2048, minibatch_size=256, num_epochs=10, lambda_=0.95)
        return config.training(vf_clip_param=math.inf, clip_param=0.2)
    config.training(train_batch_size=400, vf_loss_coeff=0.05)
    return config.reporting(min_sample_timesteps_per_iteration=2000)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "seed"),
    [("PPO", 0), slow("PPO", 1), slow("PPO", 2)]
    + [slow(name, seed) for name in ("IMPALA", "APPO") for seed in range(3)],
)
def test_cartpole(build, name, seed):
    algorithm = build(configure(name, "CartPole-v1", seed))
    assert best_return(algorithm, 450, 150_000 if name == "PPO" else 1_500_000) >= 450


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_pendulum(build, seed):
    config = configure("PPO", "Pendulum-v1", seed).training(gamma=0.9, lr=2e-3)
    config.model_config["free_log_std"] = True
    assert best_return(build(config), -250, 300_000) >= -250
