"""Feasible sets with their Euclidean projections. Each is a pytree, so a new bound doesn't recompile."""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PyTree, ScalarLike

from mti_jax.core.numerics import compute_norms

_ROUNDING_MARGIN = 1 - 2e-6  # covers float32's error in a norm


class Constraint(Protocol):
    def project(self, parameters: PyTree) -> PyTree:
        """Return the feasible parameters that are nearest to `parameters`."""


class Box(NamedTuple):
    """Bounds on each coordinate. `low` and `high` have the tree structure of the parameters."""

    low: PyTree
    high: PyTree

    def project(self, parameters: PyTree) -> PyTree:
        return optax.projections.projection_box(parameters, self.low, self.high)


class VectorBall(NamedTuple):
    """A bound on the Euclidean norm of each vector along the last axis.

    `optax.projections.projection_l2_ball` would return NaN for a zero vector at `radius=0`, and zero for a
    vector whose squared norm overflows.
    """

    radius: ScalarLike

    def project(self, parameters: PyTree) -> PyTree:
        def project_vectors(vectors: Float[Array, "*lead dim"]) -> Float[Array, "*lead dim"]:
            norms, radius = compute_norms(vectors)[..., None], self.radius * _ROUNDING_MARGIN
            return jnp.where(norms > radius, vectors * (radius / norms), vectors)

        return jax.tree.map(project_vectors, parameters)
