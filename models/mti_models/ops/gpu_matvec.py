"""The product of a 16-bit matrix and one vector, in Triton.

For one row, XLA converts both operands to float32 inside its kernel, and may launch a second kernel to add
partial sums.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from mti_models.ops import gpu_tiles as tiles
from mti_models.ops.backend import Backend
from mti_models.ops.gpu_tiles import Ref, Tiling

# Each thread loads 16 bytes of each of 4 rows at a time. 4,096 rows make about 8 programs per multiprocessor.
_ROW_BLOCK_SIZE, _COLUMN_BLOCK_SIZE = 4, 1024


@jax.jit(static_argnums=2)
def multiply_vector(
    vector: Float[Array, "inputs"], weight: Float[Array, "outputs inputs"], interpret: bool
) -> Float[Array, "outputs"]:
    """Compute `Backend.matmul`, without derivatives. `vmap` uses the reference, which reads `weight` once."""
    multiply = jax.custom_batching.custom_vmap(partial(_launch_product, interpret=interpret))

    @multiply.def_vmap
    def batch(size: int, is_mapped: list[bool], *operands: Array) -> tuple[Array, bool]:
        return jax.vmap(Backend().matmul, [0 if mapped else None for mapped in is_mapped])(*operands), True

    return multiply(vector.astype(weight.dtype), weight)


def _launch_product(vector: Array, weight: Array, interpret: bool) -> Array:
    tiling = Tiling(_ROW_BLOCK_SIZE, min(_COLUMN_BLOCK_SIZE, tiles.pad_size(len(vector))), stage_count=1)
    outputs = [jax.ShapeDtypeStruct(weight.shape[:1], jnp.float32)]
    grid = pl.cdiv(len(weight), _ROW_BLOCK_SIZE), 1, 1
    return tiles.launch_kernel(_multiply_rows, [vector, weight], outputs, grid, tiling, interpret)[0]


def _multiply_rows(vector_ref: Ref, weight_ref: Ref, output_ref: Ref, tiling: Tiling) -> None:
    shape = row_count, column_count = tiling[:2]
    rows = tiles.enumerate_block(pl.program_id(0), row_count)

    def accumulate(block: Array, total: Array) -> Array:
        columns = tiles.enumerate_block(block, column_count)[None]
        weights = tiles.load_elements(weight_ref, (rows[:, None], columns))
        # With the layout of `weights`, no tile passes through shared memory.
        vector = tiles.load_elements(vector_ref, (jnp.broadcast_to(columns, shape),))
        return total + weights.astype(jnp.float32) * vector.astype(jnp.float32)

    block_count = jnp.int32(pl.cdiv(weight_ref.shape[1], column_count))
    total = jax.lax.fori_loop(jnp.int32(0), block_count, accumulate, jnp.zeros(shape, jnp.float32))
    tiles.store_elements(output_ref, (rows,), total.sum(1))
