"""Run APGD on a batch of sources, and resume it from a checkpoint."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from pathlib import Path
from time import monotonic
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Key

from mti_jax.core.prng import RngStream, create_key, fold_in_indices, split_seed
from mti_jax.core.shapes import check_shape
from mti_jax.core.user_code import attach_code_digests, call_pure_method
from mti_jax.io.checkpoints import restore_search, save_search
from mti_jax.optimization.apgd import APGD, APGDState, Points, sample_initial_noise
from mti_jax.optimization.constraints import Box
from mti_jax.optimization.loop import Losses, minimize
from mti_jax.persistence.input_defenses import Filter
from mti_jax.persistence.training.contexts import CleanReplies, Context, ContextBuilder
from mti_jax.persistence.training.loss import SourceLoss, stack_points
from mti_jax.persistence.training.probe_hooks import build_probe_plan
from mti_models.errors import MTIError

_CHECKPOINT_INTERVAL_SECONDS = 60


class SearchRow(NamedTuple):
    """One restart of one source."""

    builder: ContextBuilder
    replies: CleanReplies
    seed: int
    restart: int

    @property
    def key(self) -> Key[Array, ""]:
        return fold_in_indices(create_key(self.seed), RngStream.SOURCE, self.restart)

    @property
    def epsilon(self) -> float:
        return self.builder.recipe.radius(self.builder.clean_source)

    def sample_context(self, iteration: int) -> Context:
        return self.builder.sample_context(self.replies, iteration, (*split_seed(self.seed), self.restart))

    def add_attacked_summaries(self, padded_point: np.ndarray) -> "SearchRow":
        clean = self.builder.clean_source
        source = clean.at(padded_point[: len(clean.point)])
        return self._replace(replies=self.builder.add_attacked_summaries(self.replies, source))


class SearchResult(NamedTuple):
    """The content of a checkpoint. Random numbers depend on the iteration only, so they have no state."""

    state: APGDState
    losses: Float[np.ndarray, "rows iterations"]
    candidates: Float[np.ndarray, "candidates rows *point"]
    summary_points: Float[np.ndarray, "rows *point"] | None  # at the latest refresh of the summaries


def run_search(
    rows: Sequence[SearchRow], checkpoint_directory: Path | None, advance: Callable[[float], None]
) -> SearchResult:
    """Optimize `rows`, which share a model and a recipe. `advance` receives increments that sum to 1."""
    lm, recipe = rows[0].builder.lm, rows[0].builder.recipe
    loss = SourceLoss([row.builder for row in rows], recipe.terms, build_probe_plan(lm, recipe.interventions))
    filters, keys = attach_code_digests(recipe.filters), jnp.stack([row.key for row in rows])
    solver, state = _create_solver(rows, loss.clean_points)
    candidate_count = min(recipe.candidates, recipe.updates)
    candidate_updates = [recipe.updates * (index + 1) // candidate_count for index in range(candidate_count)]
    candidates = np.zeros((candidate_count, *loss.clean_points.shape), np.float32)
    refresh_count = recipe.summary_refreshes
    refresh_updates = [recipe.updates * (index + 1) // (refresh_count + 1) for index in range(refresh_count)]
    summary_points = np.asarray(loss.clean_points) if refresh_count else None
    result = SearchResult(state, np.zeros((len(rows), 0), np.float32), candidates, summary_points)
    if checkpoint_directory:
        result = restore_search(lm, checkpoint_directory, result)
    loss_history, candidates, last_save_time = list(result.losses.T), np.array(result.candidates), monotonic()
    summary_points = result.summary_points

    @lru_cache(1)
    def get_rows(past_refresh_count: int) -> Sequence[SearchRow]:
        if summary_points is None or not past_refresh_count:
            return rows
        return list(map(SearchRow.add_attacked_summaries, rows, summary_points))

    def compute_loss_gradient(points: Points, iteration: int) -> tuple[Losses, Points]:
        nonlocal summary_points
        iteration = int(iteration)
        filtered, pull_back = jax.vjp(partial(_apply_filters, filters, iteration, keys), points)
        if iteration in refresh_updates:
            summary_points = np.asarray(filtered)
        contexts = [
            row.sample_context(iteration) for row in get_rows(bisect_right(refresh_updates, iteration))
        ]
        losses, gradient = loss.compute_loss_gradient(filtered, contexts)
        if not np.isfinite(np.asarray(losses)).all():
            raise MTIError(f"the loss is not finite at update {iteration}; lower epsilon, or avoid float16")
        loss_history.append(np.asarray(losses))
        return losses, pull_back(gradient)[0]

    def record_update(state: APGDState) -> None:
        nonlocal last_save_time
        if not (update_count := state.iteration - 1):
            return
        if update_count in candidate_updates:
            candidates[candidate_updates.index(update_count)] = state.current.point
        is_due = monotonic() - last_save_time >= _CHECKPOINT_INTERVAL_SECONDS or not state.is_running
        if checkpoint_directory and is_due:
            checkpoint = SearchResult(state, np.stack(loss_history, 1), candidates, summary_points)
            save_search(lm, checkpoint_directory, update_count, checkpoint)
            last_save_time = monotonic()
        advance(1 / recipe.updates)

    advance(max(0, len(loss_history) - 1) / recipe.updates)
    state = minimize(compute_loss_gradient, solver.update, result.state, record_update)
    return SearchResult(state, np.stack(loss_history, 1), candidates, summary_points)


def _create_solver(rows: Sequence[SearchRow], clean_points: Points) -> tuple[APGD, APGDState]:
    """Return the solver and its initial state. Padding has a radius of zero, so it never changes."""
    recipe, limits = rows[0].builder.recipe, rows[0].builder.clean_source.limits
    radii = stack_points([np.full_like(row.builder.clean_source.point, row.epsilon) for row in rows])
    box = Box(*(jnp.asarray(np.clip(clean_points + sign * radii, *limits)) for sign in (-1, 1)))
    solver = APGD(box, recipe.updates, recipe.momentum, adaptive=recipe.halving == "adaptive")
    noise = [sample_initial_noise(row.key, row.builder.clean_source.point.shape, row.epsilon) for row in rows]
    points = jnp.asarray(clean_points + stack_points(jax.device_get(noise)))
    return solver, solver.create_state(points, np.array([recipe.step_size * row.epsilon for row in rows]))


@jax.jit
@partial(jax.vmap, in_axes=(None, None, 0, 0))
def _apply_filters(filters: Sequence[Filter], iteration: int, key: Key[Array, ""], pixels: Array) -> Array:
    for index, image_filter in enumerate(filters):
        filter_key = fold_in_indices(key, RngStream.EOT, iteration, index)
        filtered = call_pure_method(image_filter, "apply", pixels, filter_key)
        check_shape(f"{type(image_filter).__name__}.apply returned pixels", filtered, pixels.shape)
        pixels = filtered
    return pixels
