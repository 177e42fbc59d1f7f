"""Value targets and advantages: GAE and V-trace.

`values` holds V of `batch.obs` followed by V of `batch.obs_after_cuts`.
"""

import numpy as np

from skate.rllib.batch import Array, Batch


def gae(batch: Batch, values: Array, gamma: float, lambda_: float) -> tuple[Array, Array]:
    """Targets and advantages by Schulman et al., arXiv:1506.02438, equation 16."""
    advantages = _sum_backwards(batch, _td_errors(batch, values, gamma), gamma * lambda_)
    return values[: len(batch)] + advantages, advantages


def vtrace(
    batch: Batch, values: Array, ratios: Array, gamma: float, max_rho: float, max_pg_rho: float
) -> tuple[Array, Array]:
    """Targets and advantages by Espeholt et al., arXiv:1802.01561, section 4.

    `ratios` is each action's probability under the policy to evaluate, over that when acting.
    """
    td_errors = _td_errors(batch, values, gamma)
    rho, c = np.minimum(ratios, max_rho), np.minimum(ratios, 1)
    corrections = _sum_backwards(batch, rho * td_errors, gamma * c)  # v_s - V(x_s)
    next_corrections = np.roll(corrections, -1) * _goes_on(batch)
    advantages = np.minimum(ratios, max_pg_rho) * (td_errors + gamma * next_corrections)
    return values[: len(batch)] + corrections, advantages


def _td_errors(batch: Batch, values: Array, gamma: float) -> Array:
    now = values[: len(batch)]
    after = np.roll(now, -1)
    after[batch.cut] = values[len(batch) :]
    after[batch.terminated] = 0
    return np.asarray(batch.rewards + gamma * after - now)


def _goes_on(batch: Batch) -> Array:
    return ~(batch.terminated | batch.cut)


def _sum_backwards(batch: Batch, terms: Array, decay: Array | float) -> Array:
    """Solve x[t] = terms[t] + decay[t] * x[t + 1] within each run of steps."""
    decays = decay * _goes_on(batch)
    total, sums = 0.0, []
    for term, factor in zip(terms[::-1].tolist(), decays[::-1].tolist(), strict=True):
        total = term + factor * total
        sums.append(total)
    return np.array(sums[::-1], np.float32)
