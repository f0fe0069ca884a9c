"""Optimize a perturbation's vectors by projected gradient steps, with validation and checkpoints."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from mti_jax.adversarial.training_batches import PromptSplit
from mti_jax.adversarial.training_problem import Minibatch
from mti_jax.attacks.perturbation import VectorTables
from mti_jax.io.checkpoints import restore_search, save_search
from mti_jax.optimization.constraints import VectorBall
from mti_jax.optimization.loop import minimize
from mti_jax.optimization.projected_gradient import (
    ProjectedGradient,
    ProjectedGradientState,
    build_normalized_descent,
)
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel

_DEFAULT_STEP_SIZE = 0.25  # as a fraction of epsilon


@partial(
    jax.tree_util.register_dataclass, data_fields=["epsilon", "steps", "masks"], meta_fields=["optimizer"]
)
@dataclass(frozen=True)
class Solver:
    """`ProjectedGradient` for one problem, whose parameters are the tables with a leading axis of 1."""

    optimizer: optax.GradientTransformation | None
    epsilon: float
    steps: int
    masks: VectorTables  # 1 for the trained channels, and 0 for other layers, other heads and padding

    @jax.jit
    def create_state(self, tables: VectorTables) -> ProjectedGradientState:
        return self._build_projected_gradient().create_state(_add_row_axis(tables))

    @jax.jit
    def update(
        self, batch: Minibatch | None, state: ProjectedGradientState, loss: Array, gradient: VectorTables
    ) -> ProjectedGradientState:
        """Only a line search reads `batch`."""

        def compute_losses(parameters: Any, iteration: Array) -> Array:
            assert batch is not None
            return batch.compute_loss(get_state_tables(parameters), iteration)[None]

        return self._build_projected_gradient().update(
            state, loss[None], _add_row_axis(gradient), compute_losses
        )

    def _build_projected_gradient(self) -> ProjectedGradient:
        optimizer = self.optimizer or build_normalized_descent(_DEFAULT_STEP_SIZE * self.epsilon, self.steps)
        # The result is the last iterate, which needs no evaluation: losses of minibatches aren't comparable.
        return ProjectedGradient(
            optimizer, VectorBall(self.epsilon), self.steps - 1, _add_row_axis(self.masks)
        )


class TrainingState(NamedTuple):
    """The content of a checkpoint. Random numbers depend on the step only, so they have no state."""

    solver_state: ProjectedGradientState
    # The minibatch's objective, and the validation's objective and success rate; NaN where not measured.
    history: Float[np.ndarray, "steps 3"]


class Checkpoints(NamedTuple):
    lm: LanguageModel
    directory: Path
    settings: Mapping[str, Any]  # all that the result depends on, besides the model


def run_training(
    solver: Solver,
    initial_tables: VectorTables,
    training: PromptSplit,
    validation: PromptSplit | None,
    validate_every: int,
    checkpoints: Checkpoints | None,
    advance: Callable[[float], None],
) -> TrainingState:
    """Run or resume the optimization. `advance` receives counts of completed steps."""
    initial = TrainingState(
        solver.create_state(initial_tables), np.full((solver.steps, 3), np.nan, np.float32)
    )
    if checkpoints:
        initial = restore_search(checkpoints.lm, checkpoints.directory, initial, checkpoints.settings)
    history, batch = np.array(initial.history), None

    def compute_loss_gradient(parameters: Any, iteration: Any) -> tuple[Array, VectorTables]:
        nonlocal batch
        batch = None  # frees a minibatch that isn't kept, before the next is prefilled
        batch = training.select_minibatch(step := int(iteration))
        loss, gradient = batch.compute_loss_gradient(get_state_tables(parameters), np.int32(step))
        if not all(np.isfinite(np.asarray(array)).all() for array in (loss, *gradient.values())):
            raise MTIError(
                f"the objective or its gradient is not finite at step {step + 1}; lower epsilon, avoid "
                "float16, or check the objective"
            )
        history[step, 0] = -loss
        return loss, gradient

    def update(state: ProjectedGradientState, loss: Array, gradient: VectorTables) -> ProjectedGradientState:
        return solver.update(solver.optimizer and batch, state, loss, gradient)

    def record_step(state: ProjectedGradientState) -> None:
        if (step_count := int(state.iteration)) % validate_every == 0 or not state.is_running:
            if validation:
                measurements = validation.measure([get_state_tables(state.parameters)])
                history[step_count - 1, 1:] = measurements.objective.mean(), measurements.success.mean()
            if checkpoints:
                lm, directory, settings = checkpoints
                save_search(lm, directory, step_count, TrainingState(state, history), settings)
        advance(1)

    advance(int(initial.solver_state.iteration))
    return TrainingState(minimize(compute_loss_gradient, update, initial.solver_state, record_step), history)


@jax.jit
def get_state_tables(parameters: Any) -> VectorTables:
    return jax.tree.map(lambda rows: rows[0], parameters)


def _add_row_axis(tables: VectorTables) -> Any:
    return jax.tree.map(lambda table: jnp.asarray(table)[None], tables)
