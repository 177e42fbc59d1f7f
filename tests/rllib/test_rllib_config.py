"""Configs: RLlib's defaults and builder, and the refusal of all else."""

import numpy as np
import pytest
from rl_support import learner_results, small

from skate.rllib.algorithms.callbacks import DefaultCallbacks
from skate.rllib.algorithms.impala import IMPALAConfig
from skate.rllib.algorithms.ppo import PPO, PPOConfig
from skate.rllib.core.rl_module import RLModule
from skate.rllib.core.rl_module.default_model_config import DefaultModelConfig


def test_the_builder_changes_and_returns_one_config():
    config = PPOConfig()
    built = (
        config.environment("CartPole-v1", env_config={"a": 1})
        .environment(env_config={"b": 2})
        .framework("torch")
        .api_stack(enable_rl_module_and_learner=True, enable_env_runner_and_connector_v2=True)
        .resources(num_gpus=0)
        .training(lambda_=0.9)
    )
    assert built is config
    assert (config.env, config["env_config"]) == ("CartPole-v1", {"a": 1, "b": 2})
    assert config.lambda_ == config.to_dict()["lambda"] == 0.9
    assert PPOConfig.from_dict(config.to_dict()).to_dict() == dict(config)
    assert (config["framework"], dict(config.items())["lambda"]) == ("torch", 0.9)


def test_copies_and_new_configs_share_nothing():
    config = PPOConfig().rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[4]))
    config.copy().model_config["fcnet_hiddens"].append(5)
    config.env_config["a"] = 1
    assert config.model_config["fcnet_hiddens"] == [4]
    assert PPOConfig().env_config == {}


def test_an_algorithm_keeps_the_settings_that_it_was_built_with(build):
    config = small()
    algorithm = build(config)
    config.training(train_batch_size=128)
    result = algorithm.train()
    assert result["config"]["train_batch_size"] == result["num_env_steps_sampled_lifetime"] == 64


def test_the_default_ppo_samples_4000_steps_and_takes_30_epochs_of_128(build):
    config = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=0)
    result = build(config.rl_module(model_config={"fcnet_hiddens": [4]})).train()
    assert result["num_env_steps_sampled_lifetime"] == 4000
    assert learner_results(result)["num_grad_updates_lifetime"] == 938


def test_the_batch_is_divided_among_learners_unless_given_for_each():
    config = IMPALAConfig().learners(num_learners=2)
    assert (config.total_train_batch_size, config.train_batch_size_per_learner) == (500, 250)
    assert config.training(train_batch_size_per_learner=300).total_train_batch_size == 600


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c.training(learner_class=object), "learner_class"),
        (lambda c: c.training(gama=0.9), "gama; did you mean gamma"),
        (lambda c: c.training(model={}), "rl_module"),
        (lambda c: c.training(use_gae=False), "use_gae=False"),
        (lambda c: c.training(broadcast_interval=2), "PPOConfig does not support broadcast_int"),
        (lambda c: c.env_runners(batch_mode="complete_episodes"), "batch_mode"),
        (lambda c: c.resources(num_gpus=1), "num_gpus_per_learner"),
        (lambda c: small("APPO", learner_queue_size=5).build(), "learner_queue_size"),
        (lambda c: c.framework("tf2"), "tf2"),
        (lambda c: c.api_stack(enable_rl_module_and_learner=False), "enable_rl_module"),
        (lambda c: c.multi_agent(policies={"a"}), "multi_agent"),
        (lambda c: setattr(c, "replay_buffer_config", {}), "replay_buffer_config"),
        (lambda c: PPO({**c.to_dict(), "input": "data"}), "input"),
        (lambda c: c.evaluation(evaluation_config={"render": True}).build(), "render"),
        (lambda c: c.rl_module(model_config={"use_lstm": True}).build(), "use_lstm"),
        (lambda c: c.rl_module(model_config={"use_attention": 1}).build(), "use_attention"),
        (
            lambda c: c.env_runners(env_to_module_connector=lambda env: 7).build(),
            "connector gave 7",
        ),
        (lambda c: c.callbacks(on_sample_end=print).build(), "on_sample_end"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(change, message):
    with pytest.raises(NotImplementedError, match=message):
        change(small())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("gamma", 1.5),
        ("gamma", float("nan")),
        ("lr", -1),
        ("lr", [[5, 0.1], [10, 0.2]]),
        ("lr", []),
        ("num_env_runners", 1.5),
        ("minibatch_size", 65),
        ("train_batch_size_per_learner", 0),
        ("rollout_fragment_length", 0),
        ("grad_clip_by", "size"),
        ("num_gpus_per_learner", 2),
    ],
)
def test_a_bad_value_is_named(name, value):
    with pytest.raises(ValueError, match=f"{name} is"):
        small(**{name: value}).build()


def test_an_object_in_place_of_its_class_or_spec_is_explained():
    with pytest.raises(TypeError, match="takes a class"):
        small().callbacks(DefaultCallbacks()).build()
    with pytest.raises(TypeError, match="give RLModuleSpec"):
        small().rl_module(rl_module_spec=RLModule).build()


def test_numbers_from_numpy_and_from_searches_are_taken(build):
    config = build(small(lr=np.float32(0.5), num_epochs=np.int64(2), train_batch_size=32.0)).config
    assert (config.lr, config.num_epochs, config.train_batch_size) == (0.5, 2, 32)


def test_schedules_follow_the_steps_trained(build):
    algorithm = build(small(lr=[[0, 0.4], [128, 0.2]], entropy_coeff=[[0, 1], [64, 0]]))
    results = [learner_results(algorithm.train()) for _ in range(4)]
    rates = [result["default_optimizer_learning_rate"] for result in results]
    assert rates == pytest.approx([0.4, 0.3, 0.2, 0.2])
    assert [result["curr_entropy_coeff"] for result in results] == [1, 0, 0, 0]


def test_an_iteration_lasts_its_least_time(build):
    result = build(small("IMPALA", min_time_s_per_iteration=0.1)).train()
    assert result["time_this_iter_s"] >= 0.1
