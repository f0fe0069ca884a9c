"""Estimated effects: the entries' change times the metric's mean gradient along that change."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float
from scipy.special import roots_legendre

from mti_jax.attribution.axes import TARGETS, EffectAxes
from mti_jax.attribution.effect_metric import EffectMetric
from mti_jax.attribution.patching import PatchedStep
from mti_jax.engine.cache_gradients import compute_cache_gradients
from mti_jax.engine.shared_prompts import select_cache_rows
from mti_models.cache.model_cache import LayerArrays, get_layer_arrays, replace_layer_arrays

PerPoint = Float[Any, "points"]


class Quadrature(NamedTuple):
    """Points on the line from the clean cache (0) to the donor (1), with weights that sum to 1."""

    points: PerPoint
    weights: PerPoint

    @classmethod
    def create_clean_point(cls) -> Self:
        return cls(np.zeros(1), np.ones(1))

    @classmethod
    def create_gauss_legendre(cls, point_count: int) -> Self:
        points, weights = roots_legendre(point_count)
        return cls((points + 1) / 2, weights / 2)


def compute_gradient_effects(
    step: PatchedStep,
    metric: EffectMetric,
    quadrature: Quadrature,
    axes: EffectAxes,
    stack_size: int,
    advance: Callable[[float], None],
) -> Float[np.ndarray, "batch targets layers heads positions"]:
    """Return the effects. Each `stack_size` points are one batch, and so share each reading of the weights.

    Args:
        advance: Is called with each completed fraction of the work.
    """
    batch_size, point_count = len(step.token), len(quadrature.points)
    effects = np.zeros(axes.compute_shape(batch_size, step.cache.capacity))
    summed_axes = tuple(axis for axis, name in enumerate(("head", "position"), 1) if name not in axes.names)
    padded = np.pad(np.array(quadrature, np.float32), [(0, 0), (0, -point_count % stack_size)])
    for points, weights in padded.reshape(2, -1, stack_size).swapaxes(0, 1):
        products = _compute_products(step, metric, Quadrature(points, weights), axes.layers)
        for layer_index, by_name in enumerate(jax.device_get(products)):
            for name, product in by_name.items():
                if name == "convolution_tail" and "head" in axes.names:  # it isn't replaced
                    continue
                target_index = TARGETS.index(name) if "target" in axes.names else 0
                total = product.sum(summed_axes, np.float64, keepdims=True)
                effects[:, target_index, layer_index * ("layer" in axes.names), : total.shape[1]] += total
        advance(stack_size / padded.shape[-1])
    return effects


def _compute_products(
    step: PatchedStep, metric: EffectMetric, quadrature: Quadrature, layers: list[int]
) -> list[LayerArrays]:
    """Return, for each of `layers`, each stored vector's change times its weighted sum of gradients."""
    rows = np.tile(np.arange(len(step.token)), len(quadrature.points))
    pairs = list(zip(step.cache.layers, step.donor.layers, strict=True))
    stacked = replace(
        select_cache_rows(step.cache.drop_layers(), rows),
        layers=tuple(_interpolate_layer(*pair, quadrature.points) for pair in pairs),
    )
    operands = step.model.mesh.shard_batch((stacked, step.token[rows]))
    _, gradients = compute_cache_gradients(step.model, *operands, Partial(_evaluate_rows, metric), layers[0])
    return [_multiply_changes(*pairs[index], gradients[index], quadrature.weights) for index in layers]


def _evaluate_rows(metric: EffectMetric, logprobs: Float[Array, "rows vocab"]) -> Float[Array, "rows"]:
    return metric.evaluate_logprobs(logprobs.reshape(-1, *metric.clean_logprobs.shape)).ravel()


def _subtract_layers(layer: Any, donor: Any) -> LayerArrays:
    return jax.tree.map(
        lambda old, new: new.astype(jnp.float32) - old.astype(jnp.float32),
        get_layer_arrays(layer),
        get_layer_arrays(donor),
    )


@jax.jit
def _interpolate_layer(layer: Any, donor: Any, points: PerPoint) -> Any:
    """Return a state with all rows at the first point, then all at the second, and so on."""

    def interpolate(point: Array) -> Any:
        arrays = jax.tree.map(
            lambda old, change: old + point * change, get_layer_arrays(layer), _subtract_layers(layer, donor)
        )
        return replace_layer_arrays(arrays, layer)

    return jax.tree.map(lambda stacked: jax.lax.collapse(stacked, 0, 2), jax.vmap(interpolate)(points))


@jax.jit
def _multiply_changes(layer: Any, donor: Any, gradients: LayerArrays, weights: PerPoint) -> LayerArrays:
    def multiply(change: Array, gradient: Array) -> Array:
        products = (gradient.reshape(-1, *change.shape) * change[None]).sum(-1)
        return jnp.tensordot(weights, products, 1, precision="highest").reshape(*change.shape[:2], -1)

    return jax.tree.map(multiply, _subtract_layers(layer, donor), gradients)
