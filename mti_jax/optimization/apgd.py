"""APGD (Croce and Hein, 2020): sign gradient descent in a box, with momentum and a step size that halves."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, Key

from mti_jax.optimization.constraints import Box
from mti_jax.optimization.loop import Losses

Points = Float[Array | np.ndarray, "batch *point"]


class Iterate(NamedTuple):
    point: Points
    loss: Float[Array | np.ndarray, "batch"]
    gradient: Points


class _History(NamedTuple):
    """The step size, and the losses that decide when it halves."""

    step_size: Float[Array | np.ndarray, "batch"]
    last_loss: Float[Array | np.ndarray, "batch"]  # of the last evaluation, even after a rollback
    decrease_count: Int[Array | np.ndarray, "batch"]  # of the loss, since the last check
    checked_loss: Float[Array | np.ndarray, "batch"]  # the best loss at the last check
    was_halved: Bool[Array | np.ndarray, "batch"]  # at the last check


class APGDState(NamedTuple):
    parameters: Points
    current: Iterate  # the last evaluated iterate, or `best` after a rollback
    best: Iterate
    history: _History
    # These stay on the host, so that it can prepare the next batch while the device computes a gradient.
    iteration: int
    is_running: bool


class _Schedule(NamedTuple):
    """The settings of one iteration."""

    is_first: ArrayLike
    window: ArrayLike  # the number of updates that this iteration's check covers; 0 for no check
    forces_halving: ArrayLike
    momentum: ArrayLike


class APGD(NamedTuple):
    """A solver for `minimize`, which runs from the host.

    Attributes:
        constraint: The bounds of every row.
        update_count: The number of updates. `minimize` runs one more iteration, to evaluate the last one.
        momentum: The weight of the new step, against that of the previous displacement.
        adaptive: Halve the step size and roll back to the best iterate when a check finds too little
            progress. Otherwise, halve it after each third of the updates.
    """

    constraint: Box
    update_count: int
    momentum: float = 0.75
    adaptive: bool = True

    def create_state(self, points: Points, step_sizes: Float[np.ndarray, "batch"]) -> APGDState:
        points, row_count = self.constraint.project(points), len(points)
        infinity = np.full(row_count, np.inf, np.float32)
        initial = Iterate(points, infinity, np.zeros(points.shape, points.dtype))
        history = _History(
            step_size=np.asarray(step_sizes, np.float32),
            last_loss=-infinity,
            decrease_count=np.zeros(row_count, np.int32),
            checked_loss=infinity,
            was_halved=np.ones(row_count, bool),
        )
        return APGDState(points, initial, initial, history, iteration=0, is_running=True)

    def update(self, state: APGDState, losses: Losses, gradient: Points) -> APGDState:
        """Record the evaluation of `state.parameters`, and propose the next parameters."""
        iteration, update_count = int(state.iteration), self.update_count
        thirds = () if self.adaptive else (update_count // 3, 2 * update_count // 3)
        schedule = _Schedule(
            is_first=iteration == 0,
            window=compute_check_windows(update_count).get(iteration, 0) if self.adaptive else 0,
            forces_halving=iteration > 0 and iteration in thirds,
            momentum=float(self.momentum if iteration > 0 else 1),
        )
        new = Iterate(state.parameters, losses, gradient)
        updated = _update_rows(schedule, self.constraint, new, state.current.point, state.best, state.history)
        return APGDState(*updated, iteration + 1, iteration < update_count)  # type: ignore[call-arg]


def compute_check_windows(update_count: int) -> dict[int, int]:
    """Map each update that a check follows, counted from 1, to the number of updates since the last check."""
    window, decrement, min_window = (max(1, update_count * percent // 100) for percent in (22, 3, 6))
    windows, update_index = {}, window
    while update_index <= update_count:
        windows[update_index] = window
        window = max(window - decrement, min_window)
        update_index += window
    return windows


def sample_initial_noise(key: Key[Array, ""], shape: tuple[int, ...], epsilon: float) -> Float[Array, "..."]:
    """Sample uniform noise, scaled so that its largest absolute coordinate is `epsilon`."""
    noise = jax.random.uniform(key, shape, jnp.float32, -1, 1)
    return epsilon * noise / jnp.abs(noise).max()


@jax.jit
@partial(jax.vmap, in_axes=(None, 0, 0, 0, 0, 0))
def _update_rows(
    schedule: _Schedule, box: Box, new: Iterate, previous_point: Array, best: Iterate, history: _History
) -> tuple[Array, Iterate, Iterate, _History]:
    best = optax.tree.where(new.loss < best.loss, new, best)
    is_check = jnp.asarray(schedule.window) > 0
    decrease_count = history.decrease_count + (new.loss < history.last_loss)
    is_stalled = ~history.was_halved & (best.loss >= history.checked_loss)
    rolls_back = is_check & ((4 * decrease_count <= 3 * schedule.window) | is_stalled)
    history = _History(
        step_size=jnp.where(rolls_back | schedule.forces_halving, history.step_size / 2, history.step_size),
        # As in the reference implementation, the first update is compared with a loss of zero.
        last_loss=jnp.where(schedule.is_first, 0, new.loss),
        decrease_count=jnp.where(is_check, 0, decrease_count),
        checked_loss=jnp.where(is_check | schedule.is_first, best.loss, history.checked_loss),
        was_halved=jnp.where(is_check, rolls_back, history.was_halved),
    )
    # `previous_point` isn't rolled back, so the jump to the best point enters the momentum term.
    current = optax.tree.where(rolls_back, best, new)
    point, momentum = current.point, schedule.momentum
    stepped = box.project(point - history.step_size * jnp.sign(current.gradient))
    proposal = box.project(point + momentum * (stepped - point) + (1 - momentum) * (point - previous_point))
    return proposal, current, best, history
