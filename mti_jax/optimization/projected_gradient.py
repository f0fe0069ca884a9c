"""Projected gradient descent with any optax optimizer. Each row keeps its best iterate."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, PyTree, ScalarLike

from mti_jax.core.numerics import compute_norms
from mti_jax.optimization.constraints import Constraint
from mti_jax.optimization.loop import Losses, Parameters
from mti_models.cache.indexing import select_rows
from mti_models.ops.control_flow import reduce_any_unbatched

_MOMENTUM = 0.5
_MAX_ZERO_GRADIENT_STEPS = 3  # a row stops if all of its first updates end at a zero gradient


class ProjectedGradientState(NamedTuple):
    parameters: Parameters
    optimizer_state: optax.OptState
    best_parameters: Parameters
    best_losses: Losses
    has_gradient: Bool[Array, "batch"]  # some update has led to a point with a nonzero gradient
    active_mask: Bool[Array, "batch"]
    iteration: Int[Array, ""]

    @property
    def is_running(self) -> Bool[Array, ""]:
        return reduce_any_unbatched(self.active_mask)


class ProjectedGradient(NamedTuple):
    """A solver for `minimize`. Build it inside the caller's `jit`, where its numbers may be traced.

    Attributes:
        optimizer: Runs on each row separately, so that the rows of a batch don't affect each other.
        constraint: Applies to each row's parameters.
        update_count: The number of updates. `minimize` runs one more iteration, to evaluate the last one.
        step_scales: Factors on the optimizer's updates, with the tree structure of the parameters.
    """

    optimizer: optax.GradientTransformation
    constraint: Constraint
    update_count: ScalarLike
    step_scales: Parameters | None = None

    def create_state(self, parameters: Parameters) -> ProjectedGradientState:
        parameters = jax.vmap(self.constraint.project)(parameters)
        row_count = len(jax.tree.leaves(parameters)[0])
        return ProjectedGradientState(
            parameters=parameters,
            optimizer_state=jax.vmap(self.optimizer.init)(parameters),
            best_parameters=parameters,
            best_losses=jnp.full(row_count, jnp.inf, jnp.float32),
            has_gradient=jnp.zeros(row_count, bool),
            active_mask=jnp.ones(row_count, bool),
            iteration=jnp.int32(0),
        )

    def update(
        self,
        state: ProjectedGradientState,
        losses: Losses,
        gradient: Parameters,
        compute_losses: Callable[[Parameters, Array], Losses] | None = None,
    ) -> ProjectedGradientState:
        """Take one step. Only a line search needs `compute_losses(parameters, iteration)`."""
        optimizer = optax.with_extra_args_support(self.optimizer)

        def update_row(row: Array, gradient: PyTree, loss: Array) -> tuple[PyTree, optax.OptState]:
            parameters, optimizer_state, step_scales = jax.tree.map(
                lambda rows: rows[row], (state.parameters, state.optimizer_state, self.step_scales)
            )

            def compute_row_loss(row_parameters: PyTree) -> Array:
                assert compute_losses is not None, "a line search needs compute_losses"
                batch = jax.tree.map(lambda rows, x: rows.at[row].set(x), state.parameters, row_parameters)
                return compute_losses(batch, state.iteration)[row]

            updates, optimizer_state = optimizer.update(
                gradient, optimizer_state, parameters, value=loss, grad=gradient, value_fn=compute_row_loss
            )
            if step_scales is not None:
                updates = jax.tree.map(jnp.multiply, updates, step_scales)
            return self.constraint.project(optax.apply_updates(parameters, updates)), optimizer_state

        # The initial gradient doesn't count: behind a checksum, it is nonzero until the first change.
        is_counted = state.active_mask & (state.iteration > 0)
        has_gradient = state.has_gradient | (is_counted & find_nonzero_rows(gradient))
        is_better = state.active_mask & (losses < state.best_losses)
        best = select_rows(is_better, (state.parameters, losses), (state.best_parameters, state.best_losses))
        updated = jax.vmap(update_row)(jnp.arange(len(losses)), gradient, losses)
        iteration = state.iteration + 1
        may_continue = has_gradient | (iteration <= _MAX_ZERO_GRADIENT_STEPS)
        active_mask = may_continue & (iteration <= self.update_count)
        return ProjectedGradientState(*updated, *best, has_gradient, active_mask, iteration)


def build_normalized_descent(step_size: Any, update_count: Any) -> optax.GradientTransformation:
    """Return steepest descent for a `VectorBall`, with momentum. The step decays linearly to zero."""
    return optax.chain(
        optax.stateless(lambda gradient, _: jax.tree.map(normalize_vectors, gradient)),
        optax.ema(_MOMENTUM),
        optax.scale_by_learning_rate(lambda count: step_size * (1 - count / update_count)),
    )


def normalize_vectors(vectors: Float[Array, "*lead dim"]) -> Float[Array, "*lead dim"]:
    """Scale each vector to unit norm. A zero vector stays zero."""
    norms = compute_norms(vectors)[..., None]
    return jnp.where(norms > 0, vectors / norms, 0)


def find_nonzero_rows(tree: PyTree) -> Bool[Array, "batch"]:
    """Return a mask of the rows in which any leaf of `tree` has a nonzero element."""
    return jnp.stack([(x != 0).reshape(len(x), -1).any(1) for x in jax.tree.leaves(tree)]).any(0)
