"""APGD, against the PyTorch reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from benchmarks import torch_persistence
from mti_jax.optimization.apgd import APGD, compute_check_windows, sample_initial_noise
from mti_jax.optimization.constraints import Box
from mti_jax.optimization.loop import minimize


def test_checks_follow_the_reference_schedule():
    assert list(compute_check_windows(2000)) == [440, 820, 1140, 1400, 1600, 1740, 1860, 1980]
    assert list(compute_check_windows(20_000)) == [10 * index for index in compute_check_windows(2000)]


@pytest.mark.parametrize(("update_count", "expected_updates"), [(30, [10, 20]), (2, [1]), (1, [])])
def test_nonadaptive_step_size_halves_after_each_third(update_count, expected_updates):
    solver = APGD(Box(-jnp.ones((1, 1)), jnp.ones((1, 1))), update_count, adaptive=False)
    step_sizes = [1.0]
    minimize(
        lambda points, iteration: (points[:, 0], jnp.ones_like(points)),
        solver.update,
        solver.create_state(jnp.zeros((1, 1)), np.ones(1)),
        lambda state: step_sizes.append(float(state.history.step_size[0])),
    )
    assert np.flatnonzero(np.diff(np.log2(step_sizes)) == -1).tolist() == expected_updates
    assert step_sizes[-1] == 0.5 ** len(expected_updates)


@pytest.mark.parametrize("loss_offset", [0, -10])  # the first update is compared with a loss of zero
def test_iterates_match_the_reference_through_rollbacks(loss_offset):
    centers = 0.3 * np.random.default_rng(0).normal(size=(3, 4, 2, 8)).astype(np.float32)

    def compute_losses(points, iteration, convert=np.asarray):
        return ((points - convert(centers[iteration // 5 % 3])) ** 2).sum((1, 2)) + loss_offset

    evaluated_points = []

    def compute_loss_gradient(points, iteration):
        evaluated_points.append(points)
        gradient = jax.grad(lambda points: compute_losses(points, iteration).sum())(points)
        return compute_losses(points, iteration), gradient

    start = np.array([sample_initial_noise(jax.random.key(seed), (2, 8), 0.5) for seed in range(4)])
    np.testing.assert_allclose(np.abs(start).max((1, 2)), 0.5)
    solver = APGD(Box(np.full_like(start, -0.5), np.full_like(start, 0.5)), update_count=60)
    state = minimize(compute_loss_gradient, solver.update, solver.create_state(start, np.full(4, 0.05)))
    reference = torch_persistence.run_apgd(
        lambda points, iteration: compute_losses(points, iteration, torch.tensor),
        torch.tensor(start),
        torch.zeros(1),
        epsilon=0.5,
        update_count=60,
    )
    np.testing.assert_allclose(evaluated_points[1:], [points.numpy() for points, _ in reference], atol=1e-5)
    assert (state.history.step_size < 0.05).all()
