"""Projected gradient descent and its constraints, on problems with closed-form solutions."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from mti_jax.optimization.constraints import Box, VectorBall
from mti_jax.optimization.loop import minimize
from mti_jax.optimization.projected_gradient import ProjectedGradient

CENTERS = np.array([[3.0, -4.0], [0.3, 0.4]], np.float32)


def compute_loss_gradient(parameters, iteration):
    return jnp.square(parameters - CENTERS).sum(-1) / 2, parameters - CENTERS


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["host", "compiled"])
@pytest.mark.parametrize(
    ("constraint", "expected"),
    [(VectorBall(1.0), [[0.6, -0.8], [0.3, 0.4]]), (Box(-1.0, 0.35), [[0.35, -1], [0.3, 0.35]])],
)
def test_each_row_converges_to_the_projection_of_its_minimum(transform, constraint, expected):
    solver = ProjectedGradient(optax.sgd(0.5), constraint, update_count=20)

    def solve(parameters):
        return minimize(compute_loss_gradient, solver.update, solver.create_state(parameters))

    state = transform(solve)(jnp.zeros((2, 2)))
    np.testing.assert_allclose(state.best_parameters, expected, atol=1e-5)
    assert state.iteration == 21


@pytest.mark.parametrize(("gradient", "iteration_count"), [(0.0, 4), (1.0, 7)])
def test_search_stops_early_only_if_its_gradient_is_zero(gradient, iteration_count):
    solver, iterations = ProjectedGradient(optax.sgd(0.5), VectorBall(1.0), update_count=6), []

    def compute_constant_gradient(parameters, iteration):
        iterations.append(int(iteration))
        return jnp.zeros(2), jnp.full((2, 2), gradient)

    state = minimize(compute_constant_gradient, solver.update, solver.create_state(jnp.zeros((2, 2))))
    assert iterations == list(range(iteration_count))
    assert state.has_gradient.tolist() == [gradient != 0] * 2


@pytest.mark.parametrize(
    ("radius", "vector", "expected"),
    [(0.0, [0, 0], [0, 0]), (0.0, [3, 4], [0, 0]), (5.0, [3e30, 4e30], [3, 4]), (6.0, [3, 4], [3, 4])],
)
def test_vector_ball_handles_a_zero_radius_and_an_overflowing_norm(radius, vector, expected):
    projected = VectorBall(radius).project(jnp.array(vector, jnp.float32))
    np.testing.assert_allclose(projected, expected, rtol=1e-5)
    assert np.linalg.norm(np.asarray(projected, np.float64)) <= radius
