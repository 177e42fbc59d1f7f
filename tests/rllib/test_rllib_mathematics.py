"""Estimators, distributions, losses and the optimizer, against their definitions."""

import copy
import math

import numpy as np
import pytest
import torch
from rl_support import Guess, learner_results, small
from torch import distributions

from skate.rllib.batch import Batch
from skate.rllib.core.distributions import Categorical, DiagonalGaussian
from skate.rllib.core.optimizer import Adam
from skate.rllib.core.rl_module.layers import Tanh
from skate.rllib.returns import gae, vtrace


def batch_of(rewards, endings):
    """`endings` has a character for each step: `.` goes on, `T` terminates, `C` is cut."""
    rows, cut = np.arange(len(rewards)), np.array([ending == "C" for ending in endings])
    terminated = np.array([ending == "T" for ending in endings])
    return Batch(rows, rows, rows, rows, np.float32(rewards), terminated, cut, 1000 + rows[cut])


def random_runs(seed):
    """Runs as (rewards, values with the bootstrap last, ratios), and the same as a batch."""
    random = np.random.default_rng(seed)
    runs, endings = [], ""
    for length in random.integers(1, 9, 6):
        endings += "." * (length - 1) + random.choice(["T", "C"])
        values = random.normal(size=length + 1)
        values[-1] *= endings[-1] == "C"
        runs.append((random.normal(size=length), values, random.lognormal(size=length)))
    values = [v[:-1] for _, v, _ in runs] + [v[-1:] for _, v, _ in runs if v[-1]]
    batch = batch_of(np.concatenate([rewards for rewards, _, _ in runs]), endings)
    return runs, batch, np.concatenate(values)


def test_gae_by_hand():
    # TD errors: 1 + .5 * 4 - 2 = 1, then 2 - 4 = -2 with no bootstrap, then 3 + .5 * 8 - 6 = 1.
    targets, advantages = gae(batch_of([1, 2, 3], ".TC"), np.float32([2, 4, 6, 8]), 0.5, 0.5)
    assert advantages.tolist() == [1 + 0.25 * -2, -2, 1]
    assert targets.tolist() == [2.5, 2, 7]


def test_vtrace_by_hand():
    # TD errors 1 and 2; rho is 1.5 (clipped) and 0.5; c is 1 and 0.5.
    values, ratios = np.float32([2, 4, 8]), np.float32([3, 0.5])
    targets, advantages = vtrace(batch_of([1, 2], ".C"), values, ratios, 0.5, 1.5, 2)
    assert targets.tolist() == [2 + 1.5 * 1 + 0.5 * 1 * (0.5 * 2), 4 + 0.5 * 2]
    assert advantages.tolist() == [2 * (1 + 0.5 * 5 - 2), 0.5 * (2 + 0.5 * 8 - 4)]


@pytest.mark.parametrize("seed", range(10))
def test_gae_is_the_discounted_sum_of_td_errors(seed):
    runs, batch, values = random_runs(seed)
    expected = [
        sum((0.9 * 0.8) ** (t - s) * (r[t] + 0.9 * v[t + 1] - v[t]) for t in range(s, len(r)))
        for r, v, _ in runs
        for s in range(len(r))
    ]
    np.testing.assert_allclose(gae(batch, values, 0.9, 0.8)[1], expected, atol=1e-5)


@pytest.mark.parametrize("seed", range(10))
def test_vtrace_is_equation_1_of_the_paper(seed):
    runs, batch, values = random_runs(seed)
    gamma, max_rho, max_pg_rho = 0.9, 1.3, 0.7
    targets, advantages = [], []
    for r, v, ratio in runs:
        deltas = np.minimum(ratio, max_rho) * (r + gamma * v[1:] - v[:-1])
        c = np.minimum(ratio, 1)
        vs = [
            v[s] + sum(gamma ** (t - s) * c[s:t].prod() * deltas[t] for t in range(s, len(r)))
            for s in range(len(r) + 1)
        ]
        targets += vs[:-1]
        advantages += list(np.minimum(ratio, max_pg_rho) * (r + gamma * np.array(vs[1:]) - v[:-1]))
    ratios = np.concatenate([ratio for _, _, ratio in runs])
    actual = vtrace(batch, values, ratios, gamma, max_rho, max_pg_rho)
    np.testing.assert_allclose(actual, [targets, advantages], atol=1e-5)


def test_a_piece_of_a_batch_bootstraps_from_the_step_after_it():
    pieces = batch_of(range(8), "C...T..C").split(3)
    assert [piece.cut.tolist() for piece in pieces] == [[1, 0, 1], [0, 0, 1], [0, 1]]
    assert [piece.obs_after_cuts.tolist() for piece in pieces] == [[1000, 3], [6], [1007]]
    assert Batch.join(pieces).obs.tolist() == list(range(8))


def reference(kind, inputs):
    if kind is Categorical:
        return distributions.Categorical(logits=inputs)
    return distributions.Independent(distributions.Normal(inputs[:, :2], inputs[:, 2:].exp()), 1)


@pytest.mark.parametrize("kind", [Categorical, DiagonalGaussian])
def test_distributions_agree_with_pytorchs(kind):
    torch.manual_seed(0)
    p, q = torch.randn(2, 50, 4)
    actions = kind.from_logits(p).sample()
    torch.testing.assert_close(kind(p).logp(actions), reference(kind, p).log_prob(actions))
    torch.testing.assert_close(kind(p).entropy(), reference(kind, p).entropy())
    kl = distributions.kl_divergence(reference(kind, p), reference(kind, q))
    torch.testing.assert_close(kind(p).kl(kind(q)), kl)
    torch.testing.assert_close(kind(p).to_deterministic().sample(), reference(kind, p).mode)


def test_runners_draw_from_the_distribution_that_learners_assume():
    random, rows = np.random.default_rng(0), (40_000,)
    logits = np.tile(np.log([0.1, 0.2, 0.7]), (*rows, 1))
    drawn = Categorical.draw(logits, Categorical.noise(random, rows, 3))
    np.testing.assert_allclose(np.bincount(drawn) / rows, [0.1, 0.2, 0.7], atol=0.01)
    inputs = np.tile([3, math.log(0.5)], (*rows, 1))
    drawn = DiagonalGaussian.draw(inputs, DiagonalGaussian.noise(random, rows, 2))
    np.testing.assert_allclose([drawn.mean(), drawn.std()], [3, 0.5], atol=0.01)


def test_a_masked_action_leaves_entropy_and_its_gradient_finite():
    logits = torch.tensor([[0, 0, -math.inf]], requires_grad=True)
    policy = Categorical(logits)
    total = policy.entropy() + Categorical(logits.detach()).kl(policy)
    total.backward()
    assert total.item() == pytest.approx(math.log(2))
    assert logits.grad.isfinite().all()


def test_tanh_has_the_right_value_and_gradient():
    x = torch.linspace(-4, 4, 9, dtype=torch.float64, requires_grad=True)
    torch.testing.assert_close(Tanh()(x), x.tanh())
    assert torch.autograd.gradcheck(Tanh(), x)


def test_adam_is_algorithm_1_of_its_paper():
    torch.manual_seed(0)
    convolution = torch.nn.Conv2d(3, 2, 2)
    weight, images = convolution.weight, torch.randn(4, 5, 5, 3).permute(0, 3, 1, 2)
    convolution.unused = torch.nn.Parameter(torch.ones(1))
    frozen = convolution.bias.requires_grad_(False).clone()
    optimizer = Adam(convolution)
    expected, mean, square = weight.detach().clone(), 0, 0
    for t in (1, 2, 3):
        loss = convolution(images).square().sum()
        (gradient,) = torch.autograd.grad(loss, weight, retain_graph=True)
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        expected -= 0.1 * mean / (1 - 0.9**t) / ((square / (1 - 0.999**t)).sqrt() + 1e-8)
        optimizer.step(optimizer.gradient(loss), 0.1)
        torch.testing.assert_close(weight.detach(), expected)
    assert convolution.unused.item() == 1 and torch.equal(convolution.bias, frozen)


def test_parameters_of_two_dtypes_are_refused():
    with pytest.raises(ValueError, match=r"one dtype.*float32.*float64"):
        Adam(torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1).double()))


@pytest.mark.parametrize(
    ("by", "expected"),
    [("global_norm", [3 / 13, 4 / 13, 12 / 13]), ("norm", [0.6, 0.8, 1]), ("value", [1, 1, 1])],
)
def test_gradient_clipping(by, expected):
    optimizer, gradient = Adam(torch.nn.Linear(2, 1)), torch.tensor([3.0, 4.0, 12.0])
    optimizer.clip(gradient, 14, by)
    assert gradient.tolist() == [3, 4, 12]
    optimizer.clip(gradient, 1, by)
    assert gradient.tolist() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", ["PPO", "IMPALA", "APPO"])
def test_the_loss_of_steps_by_an_older_policy(build, name):
    """Episodes of one step make every estimator simple enough to write out."""
    extra = {
        "PPO": {"vf_clip_param": 0.5, "clip_param": 0.1},
        "APPO": {"circular_buffer_iterations_per_batch": 1, "clip_param": 0.1},
    }
    config = small(name, Guess, entropy_coeff=0.3, vf_loss_coeff=0.7, **extra.get(name, {}))
    algorithm = build(config)
    batch = algorithm.env_runner_group.sample_together(64)
    behaviour = copy.deepcopy(algorithm.get_module())
    algorithm.train()
    module, obs = algorithm.get_module(), {"obs": torch.tensor(batch.obs)}
    with torch.no_grad():
        old, new = (
            reference(Categorical, policy.forward_train(obs)["action_dist_inputs"])
            for policy in (behaviour, module)
        )
        error = torch.tensor(batch.rewards) - module.compute_values(obs)
    actions = torch.tensor(batch.actions)
    ratio = (new.log_prob(actions) - old.log_prob(actions)).exp()
    assert (ratio - 1).abs().max() > 0.01

    def surrogate(advantages):
        return torch.minimum(ratio * advantages, ratio.clamp(0.9, 1.1) * advantages)

    if name == "PPO":
        kl_coeff = algorithm.get_state()["learner"]["kl_coeff"]
        loss = -surrogate((error - error.mean()) / error.std(correction=0))
        loss += 0.7 * error.square().clamp(max=0.5)
        loss += kl_coeff * distributions.kl_divergence(old, new)
    elif name == "IMPALA":
        corrected = ratio.clamp(max=1) * error
        loss = -new.log_prob(actions) * corrected + 0.7 * 0.5 * corrected.square()
    else:  # The target network is still the policy that acted.
        loss = -surrogate(error) + 0.7 * 0.5 * error.square()
    algorithm.learner_group.call("update", batch)
    actual = algorithm.learner_group.ask("get_results")["total_loss"]
    assert actual == pytest.approx((loss - 0.3 * new.entropy()).mean().item(), abs=1e-5)


@pytest.mark.parametrize(("ending", "value"), [("terminated", 1), ("both", 1), ("truncated", 2)])
@pytest.mark.parametrize("name", ["PPO", "IMPALA"])
def test_only_truncation_bootstraps(build, name, ending, value):
    """With one reward of 1 and a discount of a half, a task that goes on is worth 2."""

    class Constant(Guess):
        def step(self, action):
            return self.reset()[0], 1.0, ending != "truncated", ending != "terminated", {}

    config = small(name, Constant, gamma=0.5, lr=0.03, min_sample_timesteps_per_iteration=64 * 80)
    algorithm = build(config)
    algorithm.train()
    values = algorithm.get_module().compute_values({"obs": torch.tensor([5, 6])})
    assert values.tolist() == pytest.approx([value, value], abs=0.1)


@pytest.mark.parametrize(("kl_target", "expected"), [(1e-9, 0.2 * 1.5), (100, 0.2 * 0.5)])
def test_the_kl_coefficient_follows_its_target(build, kl_target, expected):
    result = build(small(num_epochs=3, kl_target=kl_target)).train()
    assert learner_results(result)["curr_kl_coeff"] == pytest.approx(expected)


def test_appos_target_network_follows_at_its_interval(build):
    config = small("APPO", circular_buffer_num_batches=1, target_network_update_freq=2, tau=0.25)
    algorithm = build(config)
    first = algorithm.get_state()["learner"]["weights"]["pi.0.bias"]
    for fraction in (0, 0.25):
        algorithm.train()
        state = algorithm.get_state()["learner"]
        expected = first + fraction * (state["weights"]["pi.0.bias"] - first)
        np.testing.assert_allclose(state["target_weights"]["pi.0.bias"], expected, atol=1e-6)
