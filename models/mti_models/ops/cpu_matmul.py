"""Products with weight matrices on the CPU.

XLA repacks a product's right operand, which dominates when the other operand has few rows. The fastest
formulation depends on the row count after `vmap`, and differs for the gradient, so this is a primitive.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier
from jaxtyping import Array, Float

from mti_models.jax_compat import define_linear_primitive
from mti_models.ops.linalg import einsum_float32

_MAX_SMALL_ROW_COUNT = 128
_KERNEL_COLUMNS = 16  # the right operand is fastest at a power of two below this, and a multiple of 8 above


def matmul(
    inputs: Float[Array, "*lead inputs"], weight: Float[Array, "outputs inputs"]
) -> Float[Array, "*lead outputs"]:
    return _bind_matmul(inputs.astype(jnp.float32), weight, transpose=False)


def _multiply(inputs: Array, weight: Array, *, transpose: bool) -> Array:
    rows = inputs.reshape(-1, inputs.shape[-1]).astype(weight.dtype)
    product = (_multiply_backward if transpose else _multiply_forward)(rows, weight)[: len(rows)]
    return product.reshape(*inputs.shape[:-1], weight.shape[transpose])


def _multiply_forward(rows: Array, weight: Array) -> Array:
    row_count = len(rows)
    if row_count == 1 and weight.dtype != jnp.float32:
        # As a product, XLA would first copy the weights to float32.
        return (weight.astype(jnp.float32) * rows.astype(jnp.float32)).sum(-1)[None]
    if not 1 < row_count <= _MAX_SMALL_ROW_COUNT or weight.dtype != jnp.float32:
        return einsum_float32("ri,oi->ro", rows, weight)
    padded_count = (
        1 << (row_count - 1).bit_length() if row_count < _KERNEL_COLUMNS else -(-row_count // 8) * 8
    )
    rows = jnp.pad(rows, [(0, padded_count - row_count), (0, 0)])
    return optimization_barrier(einsum_float32("oi,ri->or", weight, rows)).T


def _multiply_backward(rows: Array, weight: Array) -> Array:
    if len(rows) == 1 and weight.dtype != jnp.float32:
        rows = jnp.pad(rows, [(0, 1), (0, 0)])
    return einsum_float32("ro,oi->ri", rows, weight)


def _transpose(cotangent: Array, inputs: Any, weight: Any, *, transpose: bool) -> list[Array | None]:
    return [_bind_matmul(cotangent, weight, transpose=not transpose), None]


def _batch(operands: Sequence[Array], axes: Sequence[Any], *, transpose: bool) -> tuple[Array, int]:
    if axes[1] is None:
        return _bind_matmul(jnp.moveaxis(operands[0], axes[0], 0), operands[1], transpose=transpose), 0
    return jax.vmap(partial(_multiply_plain, transpose=transpose), tuple(axes))(*operands), 0


def _multiply_plain(inputs: Array, weight: Array, *, transpose: bool) -> Array:
    subscripts = "...o,oi->...i" if transpose else "...i,oi->...o"
    return einsum_float32(subscripts, inputs.astype(weight.dtype), weight)


_bind_matmul: Callable[..., Array] = define_linear_primitive(
    "cpu_matmul",
    _multiply,
    _transpose,
    _batch,
    jvp_rules=(
        lambda tangent, inputs, weight, transpose: _bind_matmul(tangent, weight, transpose=transpose),
        lambda tangent, inputs, weight, transpose: _multiply_plain(inputs, tangent, transpose=transpose),
    ),
)
