"""Saving, restoring, and inference from a checkpoint."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from rl_support import CONFIGS, POLICY, learner_results, small, weights_of

from skate.rllib.algorithms import Algorithm
from skate.rllib.core.rl_module import RLModule
from skate.rllib.utils.numpy import convert_to_numpy, softmax

# Written by the first release: APPO on CartPole-v1, after two iterations of 64 steps.
FORMAT_1 = Path(__file__).with_name("checkpoint_format_1")
OBS = {"obs": torch.tensor([[0.1, 0.2, -0.1, 0.3]])}


def logits(module):
    return convert_to_numpy(module.forward_inference(OBS))["action_dist_inputs"][0].tolist()


def test_softmax_of_large_logits():
    assert softmax(np.array([[1000, 1000 + np.log(3)]]))[0] == pytest.approx([0.25, 0.75])


@pytest.mark.parametrize("name", CONFIGS)
def test_a_restored_algorithm_takes_the_very_same_next_step(build, tmp_path, name):
    """Which it does only with the optimizer's moments, the KL coefficient and the target."""
    original = build(small(name, "CartPole-v1"))
    for _ in range(3):
        saved = original.train()
    path = original.save_to_path(tmp_path)
    restored = build(small(name, "CartPole-v1"))
    restored.restore_from_path(path)

    batch = original.env_runner_group.sample_together(64)
    for algorithm in (original, restored):
        algorithm.learner_group.call("update", batch)
        algorithm.get_state()
    np.testing.assert_allclose(weights_of(restored), weights_of(original), atol=1e-6)

    result = restored.train()
    assert (result["training_iteration"], result["num_env_steps_sampled_lifetime"]) == (4, 256)
    sampled = result["env_runners"]
    episodes_before = saved["env_runners"]["num_episodes_lifetime"]
    assert sampled["num_episodes_lifetime"] == episodes_before + sampled["num_episodes"]


def test_restoring_keeps_the_new_settings(build, tmp_path):
    saved = build(small(lr=0.1)).save(tmp_path)
    loaded = []
    algorithm = build(small(lr=0.2).callbacks(on_checkpoint_loaded=lambda **_: loaded.append(1)))
    algorithm.restore(saved)
    assert learner_results(algorithm.train())["default_optimizer_learning_rate"] == 0.2
    assert loaded == [1]


@pytest.mark.parametrize("place", ["{folder}", "memory://checkpoints/{folder.name}"])
def test_an_algorithm_and_its_module_open_from_a_path_alone(build, tmp_path, place):
    original = build(small(env="CartPole-v1"))
    original.train()
    path = original.save_to_path(place.format(folder=tmp_path))
    restored = Algorithm.from_checkpoint(path)
    restored.stop()
    assert (type(restored), restored.iteration) == (type(original), 1)

    modules = f"{path}/learner_group/learner/rl_module"
    for module in (
        restored.get_module(),
        RLModule.from_checkpoint(path),
        RLModule.from_checkpoint(modules)[POLICY],
        RLModule.from_checkpoint(f"{modules}/{POLICY}"),
    ):
        assert logits(module) == logits(original.get_module())
        assert module.observation_space == original.get_module().observation_space


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_saved_module_can_be_traced_for_export():
    module = RLModule.from_checkpoint(FORMAT_1)
    traced = torch.jit.trace(module, ({"obs": torch.zeros(1, 4)},), strict=False)
    assert traced(OBS)["action_dist_inputs"][0].tolist() == pytest.approx(logits(module))


def test_format_1_opens():
    algorithm = Algorithm.from_checkpoint(FORMAT_1)
    expected = pytest.approx([-0.410605, 0.132137], abs=1e-5)
    assert logits(algorithm.get_module()) == logits(RLModule.from_checkpoint(FORMAT_1)) == expected
    result = algorithm.train()
    algorithm.stop()
    assert (result["training_iteration"], result["num_env_steps_sampled_lifetime"]) == (3, 192)
    assert learner_results(result)["num_grad_updates_lifetime"] == 6


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "not a checkpoint"),
        (b"", "damaged"),
        (pickle.dumps(list(range(99)))[:50], "damaged"),
        (pickle.dumps({"format": 2}), "format 2"),
    ],
    ids=["missing", "empty", "torn", "newer"],
)
def test_a_bad_checkpoint_is_explained(tmp_path, content, message):
    if content is not None:
        (tmp_path / "algorithm.pkl").write_bytes(content)
    with pytest.raises((FileNotFoundError, ValueError), match=message):
        Algorithm.from_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("other", "message"),
    [(small("IMPALA"), "cannot restore"), (small(env_config={"width": 3}), "another network")],
)
def test_another_algorithms_checkpoint_changes_nothing(build, tmp_path, other, message):
    algorithm, other = build(small()), build(other)
    other.train()
    before = weights_of(algorithm)
    with pytest.raises(ValueError, match=message):
        algorithm.restore(other.save(tmp_path))
    assert algorithm.iteration == 0
    algorithm.get_state()
    assert np.array_equal(weights_of(algorithm), before)


def test_weights_move_between_algorithms_as_copies(build):
    source, target = build(small(seed=1)), build(small(seed=2, lr=0))
    weights = source.get_weights()
    target.set_weights(weights)
    weights[POLICY]["pi.0.bias"] += 1
    target.train()
    assert np.array_equal(weights_of(target), weights_of(source))
