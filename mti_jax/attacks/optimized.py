"""The optimized attack: Algorithm 1 of the MTI paper, with its budget enforced."""

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from mti_jax.attacks.corruptions import Corruption
from mti_jax.attacks.objectives import check_objective_target, normalize_objective
from mti_jax.attacks.search_problem import Changes, SearchProblem, apply_change
from mti_jax.attacks.selection import CorruptionResult, SearchContext, Selection, Selections, map_selections
from mti_jax.core.numerics import Vectors, compute_norms
from mti_jax.core.spec import number, static
from mti_jax.interventions.base import host_scheduled
from mti_jax.optimization.constraints import VectorBall
from mti_jax.optimization.loop import Losses, minimize
from mti_jax.optimization.projected_gradient import (
    ProjectedGradient,
    ProjectedGradientState,
    build_normalized_descent,
    find_nonzero_rows,
    normalize_vectors,
)
from mti_models.config import TransformerConfig
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel
from mti_models.ops.control_flow import stop_gradients

_RANDOM_START_SCALE = 0.1  # relative to the step scale


class Optimized(Corruption):
    """Projected gradient ascent on `objective`, restarted at each firing. Each row keeps its best iterate.

    Args:
        objective: What to maximize: an `Objective`, or a `function(outcome) -> scalar`.
        epsilon: The largest Euclidean distance of any one key or value from the vector that the model wrote.
        steps: The number of updates.
        step_size: The default optimizer's initial step, as a fraction of `epsilon`, or of half the vector's
            norm if that is smaller. It decays to zero.
        optimizer: An optax optimizer that replaces the default, normalized steps with momentum. Its step size
            is in the cache's units. Each row has its own state, so a line search costs a pass for each row.
        adaptive: Differentiate through the call's defenses. Otherwise, the search ignores them.
        draws: The number of samples of a random defense that each update averages over.
    """

    objective: Any
    epsilon: float = number()
    steps: int = number(default=20, low=1)
    step_size: float = number(default=1.0)
    optimizer: optax.GradientTransformation | None = static(default=None)
    adaptive: bool = True
    draws: int = number(default=4, low=1, high=1024, traced=False)

    local: ClassVar[bool] = False
    needs_written: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.set_fields(objective=normalize_objective(self.objective))
        if self.optimizer is not None and not isinstance(self.optimizer, optax.GradientTransformation):
            raise MTIError(f"optimizer={self.optimizer!r} is not allowed; use one such as optax.adam(0.1)")

    @property
    def horizon(self) -> int:
        return self.objective.horizon if self.adaptive else 1

    def bind(self, lm: LanguageModel) -> Self:
        if lm.config.head == "none":
            raise MTIError(f"Optimized follows a model's output, but {lm.name} has no trained head")
        return replace(self, objective=self.objective.bind(lm))

    def check_run(self, config: TransformerConfig, target: str, last_firing: int) -> None:
        if last_firing + self.objective.horizon > config.context:
            raise MTIError(
                f"a target of {self.objective.horizon} tokens after {last_firing + 1} others passes "
                f"the model's context of {config.context}; shorten one of them, or fire earlier"
            )
        check_objective_target(self.objective, config, target)

    @host_scheduled
    def apply_jointly(self, selections: Selections, context: SearchContext | None) -> CorruptionResult:
        assert context is not None
        # A search loop has no reverse-mode rule, so outer gradients treat the directions as constants.
        frozen, frozen_selections = stop_gradients((self, selections))
        problem = SearchProblem.build(frozen.objective, frozen.epsilon, context, self.draws * self.adaptive)

        # Only a line search reads `problem`. Passing it costs time, so the default optimizer omits it.
        update = partial(frozen._update_search, frozen_selections, self.optimizer and problem)
        state = minimize(problem.compute_loss_gradient, update, frozen._start_search(frozen_selections))
        return self._finish_search(selections, state.best_parameters, state.has_gradient)

    @jax.jit
    def _start_search(self, selections: Selections) -> ProjectedGradientState:
        changes = map_selections(self._create_initial_change, selections)
        return self._build_solver(selections).create_state(changes)

    @jax.jit
    def _update_search(
        self,
        selections: Selections,
        problem: Any,
        state: ProjectedGradientState,
        losses: Losses,
        gradient: Changes,
    ) -> ProjectedGradientState:
        compute_losses = None if problem is None else problem.compute_losses
        return self._build_solver(selections).update(state, losses, gradient, compute_losses)

    @jax.jit
    def _finish_search(
        self, selections: Selections, changes: Changes, has_gradient: Bool[Array, "batch"]
    ) -> CorruptionResult:
        epsilon = jax.lax.stop_gradient(self.epsilon)
        scale = 1 + (self.epsilon - epsilon) / jnp.where(epsilon > 0, epsilon, 1)  # 1, with its gradient
        vectors = jax.tree.map(
            lambda change, selection: apply_change(epsilon, selection, change * scale), changes, selections
        )
        has_selection = find_nonzero_rows(map_selections(lambda selection: selection.mask, selections))
        return CorruptionResult(vectors, has_selection & (jnp.ravel(epsilon) > 0) & ~has_gradient)

    def _build_solver(self, selections: Selections) -> ProjectedGradient:
        constraint = VectorBall(self.epsilon)
        if self.optimizer is not None:
            return ProjectedGradient(self.optimizer, constraint, self.steps)
        optimizer = build_normalized_descent(self.step_size, self.steps)
        step_scales = map_selections(self._compute_step_scale, selections)
        return ProjectedGradient(optimizer, constraint, self.steps, step_scales)

    def _create_initial_change(self, selection: Selection) -> Vectors:
        assert selection.written is not None
        change = jnp.nan_to_num(selection.stored.astype(jnp.float32) - selection.written.astype(jnp.float32))
        if not self.objective.random_start:
            return change
        direction = normalize_vectors(selection.normal())
        return change + _RANDOM_START_SCALE * self._compute_step_scale(selection) * direction

    def _compute_step_scale(self, selection: Selection) -> Float[Array, "batch kv_heads selected 1"]:
        """Limit the step, since one as long as the vector saturates attention and zeroes the gradient."""
        assert selection.written is not None
        return jnp.minimum(self.epsilon, compute_norms(selection.written)[..., None] / 2)


class OptimizedPerRow(Optimized):
    """`Optimized` with a budget for each row of one batch. It must be the first attack on its entries."""

    epsilon: Float[Any, "batch 1 1 1"]

    def _build_solver(self, selections: Selections) -> ProjectedGradient:
        # The solver's constraint is shared by all rows, so `_update_search` projects instead.
        return super()._build_solver(selections)._replace(constraint=VectorBall(jnp.inf))

    @jax.jit
    def _update_search(self, *arguments: Any) -> ProjectedGradientState:
        state = super()._update_search(*arguments)
        return state._replace(parameters=VectorBall(self.epsilon).project(state.parameters))
