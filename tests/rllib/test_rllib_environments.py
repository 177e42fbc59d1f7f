"""Environments, spaces, modules, evaluation and callbacks, all in this process."""

import itertools
import math
import types

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from rl_support import CONFIGS, POLICY, Counter, Guess, small, weights_of
from torch import nn

from skate.rllib.callbacks.callbacks import RLlibCallback
from skate.rllib.connectors.env_to_module import FlattenObservations
from skate.rllib.core import Columns
from skate.rllib.core.rl_module.apis import ValueFunctionAPI
from skate.rllib.core.rl_module.default_model_config import DefaultModelConfig
from skate.rllib.core.rl_module.rl_module import RLModuleSpec
from skate.rllib.core.rl_module.torch import TorchRLModule
from skate.rllib.env.environments import action_translator
from skate.rllib.utils.annotations import override
from skate.rllib.utils.typing import TensorType
from skate.tune.registry import register_env


@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_every_row_is_a_real_step_and_final_observations_are_kept(build, ending):
    config = small(env_config={"ending": ending}, disable_env_checking=True)
    runners = build(config).env_runner_group
    batch = runners.sample_together(8)
    assert batch.obs.tolist() == [[0, 1], [1, 1], [2, 1], [0, 2]] * 2
    assert batch.rewards.tolist() == [1] * 8
    truncated = ending == "truncated"
    assert batch.terminated.tolist() == [0, 0, not truncated, 0] * 2
    assert batch.cut.tolist() == [0, 0, truncated, 1] * 2
    assert batch.obs_after_cuts.tolist() == ([[3, 1]] * truncated + [[1, 2]]) * 2
    assert runners.sample_together(2).obs.tolist() == [[1, 2]] * 2


def test_episodes_are_counted_across_fragments_over_a_window(build):
    config = small(env_config={"length": 40, "reward": 0.5}, metrics_num_episodes_for_smoothing=2)
    algorithm = build(config.environment(clip_rewards=0.1))
    first, second = (algorithm.train()["env_runners"] for _ in range(2))
    assert math.isnan(first["episode_return_mean"])
    assert (second["episode_return_mean"], second["episode_len_mean"]) == (20, 40)
    algorithm.env_runner.env.set_attr("length", 32)
    third = algorithm.train()["env_runners"]
    assert (third["episode_len_max"], third["num_episodes"]) == (32, 2)
    assert (third["num_episodes_lifetime"], third["num_env_steps_sampled_lifetime"]) == (4, 192)


@pytest.mark.parametrize(("limit", "expected"), [(None, -3), (True, -1), (2, -2)])
def test_rewards_are_clipped_for_learning(build, limit, expected):
    algorithm = build(small(env_config={"reward": -3}, clip_rewards=limit))
    assert set(algorithm.env_runner_group.sample_together(4).rewards) == {expected}


@pytest.mark.parametrize(
    ("name", "env_config", "model"),
    [
        *[(name, {"continuous": kind}, {}) for name in CONFIGS for kind in (False, True)],
        ("PPO", {"continuous": True}, {"free_log_std": True, "fcnet_use_layernorm": True}),
        ("PPO", {"sign": "scalar"}, {"head_fcnet_hiddens": [8]}),
        ("PPO", {"sign": "matrix"}, {}),
        ("PPO", {"sign": "image"}, {}),
        ("IMPALA", {"sign": "image"}, {"conv_filters": [[4, [3, 2], 2, "valid"]]}),
    ],
)
def test_each_kind_of_space_is_learned(build, name, env_config, model):
    config = small(name, Guess, env_config, num_envs_per_env_runner=32)
    config.model_config |= model
    config.reporting(min_sample_timesteps_per_iteration=64 * 30)
    config.evaluation(evaluation_duration=32, evaluation_config={"explore": False})
    algorithm = build(config)
    algorithm.train()
    assert algorithm.evaluate()["env_runners"]["episode_return_mean"] == 1
    env = Guess(env_config)
    for seed in range(4):
        action = algorithm.compute_single_action(env.reset(seed=seed)[0], explore=False)
        assert env.step(action)[1] == 1


def test_an_observation_of_the_wrong_shape_is_named(build):
    with pytest.raises(ValueError, match=r"observation has shape \(3,\)"):
        build(small()).compute_single_action([1, 2, 3])


def test_actions_are_stretched_or_clipped_to_their_bounds():
    rows, space = np.float32([[-3], [0], [0.5]]), Box(0, 4, (1,))
    for normalize, clip, expected in [(1, 0, [0, 2, 3]), (0, 1, [0, 0, 0.5]), (0, 0, [-3, 0, 0.5])]:
        assert np.ravel(action_translator(space, normalize, clip)(rows)).tolist() == expected
    unbounded = action_translator(Box(-np.inf, np.inf, (1,)), True, False)(rows)
    assert np.ravel(unbounded).tolist() == [-3, 0, 0.5]
    assert not np.shares_memory(unbounded[0], rows)


def test_an_environment_by_registered_name_is_told_which_copy_it_is(build):
    register_env("counter", lambda context: Counter(context))
    envs = build(small(env="counter", env_config={"length": 9})).env_runner.env.envs
    seen = [(env.length, env.config.worker_index, env.config.vector_index) for env in envs]
    assert seen == [(9, 0, 0), (9, 0, 1)]


def test_env_config_reaches_an_environment_made_by_id(build):
    algorithm = build(small(env="Pendulum-v1", env_config={"g": 2.0, "max_episode_steps": 7}))
    assert algorithm.train()["env_runners"]["episode_len_mean"] == 7
    assert algorithm.env_runner.env.get_attr("g") == (2.0, 2.0)


@pytest.mark.parametrize(
    "connector",
    [lambda env: FlattenObservations(), lambda env, spaces, device: [FlattenObservations()]],
)
def test_the_flattening_connector_takes_nested_observations(build, connector):
    def nested(context):
        space = Dict(sign=Discrete(2, start=5), extra=Box(0, 9, (1,)))
        return gym.wrappers.TransformObservation(
            Guess(context), lambda sign: {"sign": sign, "extra": np.float32([7])}, space
        )

    algorithm = build(small(env=nested, env_to_module_connector=connector))
    batch = algorithm.env_runner_group.sample_together(20)
    assert batch.obs.dtype == np.float32
    assert np.unique(batch.obs, axis=0).tolist() == [[7, 0, 1], [7, 1, 0]]


def test_a_curriculum_remakes_the_environments(build, runs):
    algorithm = build(small(env_config={"closed": runs}, metrics_num_episodes_for_smoothing=1))
    algorithm.train()
    algorithm.env_runner.config.environment(env_config={"length": 16})
    algorithm.env_runner.make_env()
    assert len(runs.read()) == 2
    sampled = algorithm.train()["env_runners"]
    assert (sampled["episode_len_mean"], sampled["num_episodes"]) == (16, 4)


def changed(**attributes):
    def make(context):
        env = Counter(context)
        vars(env).update(attributes)
        return env

    return make


@pytest.mark.parametrize(
    ("env", "error", "message"),
    [
        (None, ValueError, r"config.environment\(\)"),
        ("Nowhere-v0", ValueError, "Nowhere.*register_env"),
        (lambda context: object(), TypeError, "Subclass gymnasium.Env"),
        (lambda context: gym.make_vec("CartPole-v1"), TypeError, "num_envs_per_env_runner"),
        (changed(reset=lambda: np.zeros(2)), TypeError, "reset takes no seed"),
        (changed(reset=lambda seed: np.zeros(2)), TypeError, r"does not return \(obs, info\)"),
        (changed(step=lambda action: (0, 0, 0, {})), TypeError, "returns 4 values.*truncated"),
        (changed(observation_space=Box(0, 1, (3,))), ValueError, r"shape \(2,\)"),
        (changed(observation_space=Dict(a=Discrete(2))), NotImplementedError, "FlattenObs"),
        (changed(action_space=MultiDiscrete([2, 2])), NotImplementedError, "MultiDiscrete"),
        (changed(action_space=Box(0, 3, (1,), int)), NotImplementedError, "of floats"),
    ],
)
def test_an_unusable_environment_says_what_to_change(env, error, message):
    with pytest.raises(error, match=message):
        small(env=env).build()


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("reward", [math.nan, 1e30])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_numbers_that_are_not_finite_fail_and_leave_the_weights(build, name, reward):
    config = small(name, env_config={"reward": reward})
    algorithm = build(config.training(vf_clip_param=math.inf) if name == "PPO" else config)
    before = weights_of(algorithm)
    with pytest.raises(FloatingPointError):
        algorithm.train()
    algorithm.get_state()
    assert np.array_equal(weights_of(algorithm), before)


@pytest.mark.parametrize("name", ["PPO", "IMPALA"])
def test_evaluation_gives_each_copy_its_share_and_leaves_training_alone(build, name):
    config = small(name, env_config={"length": 2, "extra": 20})
    config.evaluation(evaluation_interval=2, evaluation_duration=5)
    algorithm = build(
        config.evaluation(evaluation_config=config.overrides(env_config={"reward": 2}))
    )
    assert "evaluation" not in algorithm.train()
    result = algorithm.train()
    evaluated = result["evaluation"]["env_runners"]
    assert evaluated["num_episodes"] == 5
    assert evaluated["episode_return_mean"] == 2 * (3 * 2 + 2 * 22) / 5
    assert result["num_env_steps_sampled_lifetime"] == 128


def test_evaluation_by_steps_and_of_episodes_that_never_end(build, caplog):
    config = small(env_config={"length": math.inf}, evaluation_duration=7)
    by_steps = build(config.copy().evaluation(evaluation_duration_unit="timesteps"))
    assert by_steps.evaluate()["env_runners"]["num_env_steps_sampled"] == 7
    endless = build(config.evaluation(evaluation_sample_timeout_s=0.05))
    assert math.isnan(endless.evaluate()["env_runners"]["episode_return_mean"])
    assert "evaluation_sample_timeout_s" in caplog.text


def test_evaluation_is_not_cut_short_while_episodes_end(build, monkeypatch):
    clock = types.SimpleNamespace(monotonic=itertools.count().__next__)
    monkeypatch.setattr("skate.rllib.env.env_runner.time", clock)
    algorithm = build(small(evaluation_duration=40, evaluation_sample_timeout_s=10))
    assert algorithm.evaluate()["env_runners"]["num_episodes"] == 40


def test_a_seed_fixes_the_run_whether_or_not_it_is_evaluated(build):
    def run(**settings):
        algorithm = build(small(env="CartPole-v1", minibatch_size=16, **settings))
        for _ in range(3):
            algorithm.train()
        return weights_of(algorithm).tolist()

    assert run(seed=1) == run(seed=1, evaluation_interval=1) != run(seed=2)
    assert run(seed=None) != run(seed=None)


def test_callbacks_see_episodes_and_log_metrics(build):
    events = []

    class Watcher(RLlibCallback):
        def on_episode_start(self, *, episode, **kwargs):
            episode.custom_data["seen"] = []

        def on_episode_step(self, *, episode, **kwargs):
            episode.custom_data["seen"].append(episode.get_observations(-1)[0])

        def on_episode_end(self, *, episode, metrics_logger, env_index, **kwargs):
            super().on_episode_end(episode=episode)
            assert episode.custom_data["seen"] == [obs[0] for obs in episode.observations[1:]]
            assert episode.is_terminated and len(episode) == episode.get_return() == 3
            metrics_logger.log_value(("mine", "copy"), env_index, reduce="max")
            metrics_logger.log_dict({"ends": 1}, key="mine", reduce="sum")

        def on_train_result(self, *, result, **kwargs):
            result["seen_iteration"] = result["training_iteration"]

    def note(event):
        return lambda **kwargs: events.append(event)

    names = ["on_environment_created", "on_algorithm_init", "on_evaluate_start", "on_evaluate_end"]
    algorithm = build(small().callbacks(Watcher, **{name: note(name) for name in names}))
    result = algorithm.train()
    assert result["env_runners"]["mine"] == {"copy": 1, "ends": 20}
    assert result["seen_iteration"] == 1
    algorithm.evaluate()
    assert events == [*names[:2], names[0], *names[2:]]


def test_logged_values_are_reduced_as_asked(build):
    algorithm = build(small())
    ways = {
        "ema": {"ema_coeff": 0.5},
        "mean": {"reduce": "mean"},
        "window": {"window": 3},
        "total": {"reduce": "lifetime_sum"},
        "last": {"reduce": "item"},
    }
    for values in ([2, 4], [6, 8]):
        for value in values:
            for name, how in ways.items():
                algorithm.metrics.log_value(name, value, **how)
        result = algorithm.train()
    assert [result[name] for name in ways] == [6.25, 7, 6, 20, 8]


class Table(TorchRLModule, ValueFunctionAPI):
    @override(TorchRLModule)
    def setup(self):
        self.rows = nn.Embedding(7, self.model_config["columns"])

    def _forward(self, batch, **kwargs):
        return {Columns.ACTION_DIST_INPUTS: self.rows(batch[Columns.OBS])[:, 1:]}

    def compute_values(self, batch, embeddings=None) -> TensorType:
        return self.rows(batch[Columns.OBS])[:, 0]


def with_module(name, cls, columns=3):
    spec = RLModuleSpec(module_class=cls, model_config={"columns": columns})
    return small(name, Guess, lr=0.2).rl_module(rl_module_spec=spec)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_custom_module_learns(build, name):
    algorithm = build(with_module(name, Table).reporting(min_sample_timesteps_per_iteration=1500))
    algorithm.train()
    logits = algorithm.get_module().forward_inference({"obs": torch.tensor([5, 6])})
    assert logits["action_dist_inputs"].argmax(-1).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("methods", "columns", "message"),
    [
        ({}, 4, r"shape \(2, 2\)"),
        ({"compute_values": lambda self, batch: torch.zeros(2, 1)}, 3, r"shape \(2,\)"),
        ({"get_initial_state": lambda self: {"h": 0}}, 3, "recurrent"),
        ({"get_train_action_dist_cls": lambda self: object}, 3, "distribution"),
        ({"_forward_exploration": lambda self, batch: {"actions": 0}}, 3, "returns 'actions'"),
    ],
)
def test_a_custom_module_that_would_train_wrongly_is_refused(methods, columns, message):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        with_module("PPO", type("Odd", (Table,), methods), columns).build()


def test_the_default_module_has_rllibs_shape(build):
    def shapes(config):
        weights = build(config).get_weights()[POLICY]
        return [array.shape for name, array in weights.items() if name.endswith("weight")]

    encoder, heads = [(256, 2), (256, 256)], [(2, 256), (1, 256)]
    assert shapes(small(model_config={})) == encoder * 2 + heads
    assert shapes(small(model_config=DefaultModelConfig())) == encoder + heads
    assert shapes(small("IMPALA", model_config={})) == encoder + heads
    convolutions = [(16, 3, 5, 5), (32, 16, 5, 5), (2, 3 * 3 * 32), (1, 3 * 3 * 32)]
    assert shapes(small("IMPALA", Guess, {"sign": "image"})) == convolutions


def test_initializers_are_used(build):
    model = {"head_fcnet_bias_initializer": "constant_", "fcnet_kernel_initializer": nn.init.zeros_}
    config = small(model_config=model | {"head_fcnet_bias_initializer_kwargs": {"val": 3}})
    weights = build(config).get_weights()[POLICY]
    assert weights["pi.0.bias"].tolist() == [3, 3] and not weights["encoder.0.weight"].any()


def test_stop_closes_environments_and_ends_training(build, runs):
    algorithm = build(small(env_config={"closed": runs}))
    algorithm.stop()
    assert len(runs.read()) == 2
    with pytest.raises(RuntimeError, match="has been stopped"):
        algorithm.train()
